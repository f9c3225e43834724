"""The heads for pairs, tags and answers, beside transformers, on tiny random checkpoints."""

import itertools

import checkpoints
import numpy as np
import pandas as pd
import pytest
from samples import told
from terms import assert_close

import glassfold as gf
from glassfold.data.schema.templates import Template

pytestmark = pytest.mark.filterwarnings("ignore::glassfold.GlassfoldWarning")
TAGS = ["O", "B-X", "I-X", "B-Y"]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 4}
SIZES |= {"vocab_size": 18, "max_position_embeddings": 18, "initializer_range": 0.5}
SIZES |= {"id2label": dict(enumerate(TAGS))}


def saved(torch, transformers, folder, family, job):
    """A checkpoint that transformers made, with its model and its tokenizer."""
    (checkpoints.roberta if family == "Roberta" else checkpoints.bert)(folder)
    checkpoints.change(folder, "tokenizer_config.json", model_max_length=16)
    sizes = SIZES | {"hidden_dim" if family == "DistilBert" else "intermediate_size": 12}
    sizes |= {"type_vocab_size": 1} if family == "Roberta" else {}
    sizes |= {"num_labels": 2, "id2label": None} if job == "QuestionAnswering" else {}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**sizes)
    (peer := getattr(transformers, f"{family}For{job}")(config)).save_pretrained(folder)
    return peer.eval(), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
def test_pairs_agree_wherever_they_are_cut(torch, transformers, tmp_path, family):
    peer, tokenizer = saved(torch, transformers, tmp_path, family, "SequenceClassification")
    lengths = itertools.product([0, 1, 3, 6, 7, 9, 30], repeat=2)
    pairs = [(" ".join(["good"] * m), " ".join(["bad"] * n)) for m, n in lengths]
    model = gf.import_model(tmp_path, text=["a", "b"])
    assert told(model.notes, "Against transformers, on made-up texts")
    given = tokenizer(pairs, truncation=True, padding=True, return_tensors="pt")
    expected = peer(**given).logits.softmax(1).detach().numpy()
    assert_close(np.array(model.predict(pairs).to_dict()["probabilities"]), expected, 1e-5)


@pytest.mark.parametrize(
    ("family", "texts"),
    [
        ("Bert", ["The unhürried films isn't bad.", "bad\u200b£5 映画 😀😀 n_t", "good\n\nfilm"]),
        ("Roberta", ["good goad go gobad good", "bad go good"]),
    ],
)
def test_entities_are_those_of_the_pipeline(torch, transformers, tmp_path, family, texts):
    peer, tokenizer = saved(torch, transformers, tmp_path, family, "TokenClassification")
    model, tag = gf.import_model(tmp_path), transformers.pipeline("ner", peer, tokenizer=tokenizer)
    assert told(model.notes, "Against transformers, on made-up texts")
    with pytest.warns(UserWarning) if family == "Roberta" else np.errstate():
        expected = [*itertools.chain(*tag(texts, aggregation_strategy="first"))]
    found = [*itertools.chain(*model.predict(texts))]
    assert [(e["type"], e["start"], e["end"]) for e in found] == [
        (e["entity_group"], e["start"], e["end"]) for e in expected
    ]
    assert_close([e["probability"] for e in found], [e["score"] for e in expected], 1e-5)
    assert found


@pytest.mark.parametrize("family", ["DistilBert", "Roberta"])
def test_a_long_context_has_the_windows_of_transformers(torch, transformers, tmp_path, family):
    peer, tokenizer = saved(torch, transformers, tmp_path, family, "QuestionAnswering")
    question, context = "go", "good bad. " * 3 + "bad go good. good"
    model = gf.import_model(tmp_path)
    assert told(model.notes, "Against transformers, on made-up texts")
    (reading,) = model._task._read(model.net, [question], [context])
    options = {"truncation": "only_second", "stride": 8, "return_overflowing_tokens": True}
    given = tokenizer(question, context, padding=True, **options)
    found = peer(**{key: torch.tensor(given[key]) for key in tokenizer.model_input_names})
    assert len(reading.chances) == len(found.start_logits) > 1
    for window, chances in enumerate(reading.chances):
        places = [0] + [i for i, side in enumerate(given.sequence_ids(window)) if side == 1]
        logits = torch.stack([found.start_logits, found.end_logits], -1)[window, places]
        assert_close(chances, logits.softmax(0).detach().numpy(), 1e-5)


def test_the_check_notices_wrong_token_types(transformers, tmp_path, monkeypatch):
    monkeypatch.setattr(Template, "fill_types", lambda self, *texts: 0 * self.fill(*texts))
    with pytest.raises(gf.GlassfoldError, match="tokenizer differs"):
        gf.import_model(checkpoints.bert(tmp_path, ["score"]), text=["a", "b"])


def test_tags_are_scored_on_import_and_reported(transformers, tmp_path):
    folder = checkpoints.with_head(
        checkpoints.bert(tmp_path, layers=1), "TokenClassification", TAGS
    )
    texts = map(" ".join, itertools.product(["good", "bad", "film", "the"], repeat=2))
    rows = pd.DataFrame({"text": texts, "truth": "B-X I-X"})
    model = gf.import_model(folder, rows, "truth")
    assert told(model.notes, "16 texts") and model.evaluation.baselines["no_entity"]["f1"] == 0
    model.report(rows, tmp_path / "report.html")
    assert "gf-word gf-marked" in (tmp_path / "report.html").read_text()
