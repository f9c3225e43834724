"""Checks an imported language model against transformers, where that is installed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from glassfold.core.primitives.weighted import token_count
from glassfold.core.term import Network
from glassfold.core.types import expect_seq
from glassfold.errors import GlassfoldError
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained import peers
from glassfold.formats.pretrained.chat import conversation
from glassfold.formats.pretrained.checkpoint import Checkpoint

_TOKENS_RUN = 96


def check_language_model(
    checkpoint: Checkpoint,
    net: Network,
    longest: int,
    unknown: Sequence[str],
    encode: Callable[[str], list[int]] | None,
    chat: tuple[str | None] | None,
) -> Agreement:
    """Compare a language model's prompts and logits with transformers', and refuse any that differ.

    It is also refused if it has `unknown` settings and transformers cannot be run. `encode` gives a
    prompt's tokens. For a chat, `chat` holds the system message.
    """
    agreement = Agreement("transformers", None)
    if peers.is_installed("transformers", "torch"):
        count = token_count(expect_seq(net.dom).item)
        tokens = np.random.default_rng(0).integers(count, size=min(longest, _TOKENS_RUN))
        try:
            with peers.running_source(), peers.quiet_transformers() as transformers:
                prompts = _prompts(transformers, checkpoint, chat) if encode else []
                expected = _logits(transformers, checkpoint, tokens)
        except peers.SourceFailed as failure:
            agreement = Agreement("transformers", None, hindrance=str(failure))
        else:
            for text, accepted in prompts:
                if encode and encode(text) not in accepted:
                    raise GlassfoldError(
                        f"The imported tokenizer differs from that of transformers on the text "
                        f"{text[:60]!r}, so {checkpoint.name} was refused."
                    )
            agreement = Agreement.of("transformers", net(tokens), expected, "made-up tokens")
    if agreement.difference is None:
        peers.refuse_unchecked(checkpoint, unknown)
    return agreement


def _logits(transformers: Any, checkpoint: Checkpoint, tokens: np.ndarray) -> np.ndarray:
    load = transformers.AutoModelForCausalLM.from_pretrained
    peer = load(checkpoint.folder, use_safetensors=True, **peers.SAFELY).float().eval()
    return peers.on_one_example(lambda batch: peer(batch).logits)(tokens)


def _prompts(
    transformers: Any, checkpoint: Checkpoint, chat: tuple[str | None] | None
) -> list[tuple[str, list[list[int]]]]:
    """Return some texts, each with the ways in which transformers tokenizes it as a prompt.

    From version 5, its classes put some rules of their own in place of those in a tokenizer.json.
    The model was trained with the file's, so either is accepted.
    """
    kinds = [transformers.AutoTokenizer]
    kinds += [transformers.PreTrainedTokenizerFast] * (
        checkpoint.folder / "tokenizer.json"
    ).exists()
    tokenizers = [kind.from_pretrained(checkpoint.folder, **peers.SAFELY) for kind in kinds]

    def tokens(text: str) -> list[list[int]]:
        if chat is not None:
            text = tokenizers[0].apply_chat_template(
                conversation(text, *chat), add_generation_prompt=True, tokenize=False
            )
        return [each(text, add_special_tokens=chat is None).input_ids for each in tokenizers]

    texts = [text.replace("</s>", "") for text in peers.made_up_texts(0)]
    return [(text, tokens(text)) for text in texts]
