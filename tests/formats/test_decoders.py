"""Tiny random language models that transformers saved, against transformers."""

import json

import checkpoints
import numpy as np
import pytest
import tiny_decoders as tiny
from samples import notes, told
from scipy.special import log_softmax

import glassfold as gf

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 96}
GPT2 = {"vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 96}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
TOKENS = np.random.default_rng(0).integers(50, size=96)


def imported(folder, **options):
    with notes():
        model = gf.import_model(folder, **options)
    assert told(model.notes, "Against transformers")
    return model


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("GPT2", GPT2 | {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
        ("Llama", SIZES | {"rope_parameters": LLAMA3, "head_dim": 12}),
        ("Llama", SIZES | {"rope_scaling": {"type": "linear", "factor": 4.0}, "head_dim": 12}),
        ("Llama", SIZES | {"rope_scaling": {"type": "dynamic", "factor": 4.0}, "head_dim": 12}),
        ("Mistral", SIZES | {"sliding_window": 5, "tie_word_embeddings": True}),
        (
            "Qwen2",
            SIZES | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
        ),
    ],
)
def test_sharded_weights_in_bfloat16_agree(torch, transformers, tmp_path, family, config):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**json.loads(json.dumps(config)))
    peer = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weights in peer.parameters():
            weights += 0.3 * torch.randn_like(weights)
    peer.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size=4000)
    assert (tmp_path / "model.safetensors.index.json").exists()
    peer = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).float().eval()
    with torch.no_grad():
        expected = peer(torch.tensor(TOKENS)[None]).logits[0].log_softmax(-1).numpy()
    net = imported(tmp_path).net
    np.testing.assert_allclose(log_softmax(net(TOKENS), axis=1), expected, atol=1e-4)
    if rope := json.loads((tmp_path / "config.json").read_text()).get("rope_parameters"):
        older = {"rope_parameters": None, "rope_theta": rope.pop("rope_theta"), "layer_types": None}
        checkpoints.change(tmp_path, "config.json", **older, rope_scaling=rope)
        assert tiny.imported(tmp_path).net == net  # as transformers 4 spells it


def test_a_chat_is_answered_as_transformers_answers_it(torch, transformers, tmp_path):
    template = "{{ bos_token }}\n  {% generation %}\n" + tiny.CHAT + "{% endgeneration %}"
    source = tiny.llama(tmp_path, template, num_hidden_layers=1)
    settings = {"eos_token_id": [2, 100], "repetition_penalty": 1.3}
    checkpoints.change(source, "generation_config.json", **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    peer = transformers.AutoModelForCausalLM.from_pretrained(source).eval()
    texts, expected = ["the cat sat", " Why?\n", "映画"], []
    for text in texts:
        turns = [{"role": "system", "content": "Hi"}, {"role": "user", "content": text}]
        given = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )["input_ids"]
        written = peer.generate(given, max_new_tokens=12, do_sample=False)[0, given.shape[1] :]
        expected.append(
            tokenizer.decode([t for t in written if t != 100], skip_special_tokens=True)
        )
    assert imported(source, system="Hi").predict(texts, tokens=12) == expected
