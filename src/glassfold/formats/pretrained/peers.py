"""A checkpoint run by the library that saved it, if the user has that, to check our reading."""

import contextlib
import importlib.util
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from glassfold.core.term import Network
from glassfold.core.types import Array, expect_seq
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained.inputs import lowers_texts
from glassfold.formats.pretrained.parts import Pretrained

SENTENCE = "It isn't a Bad film: the naïve, unhurried 1970s plot works!"


def compared(model: Pretrained, tokens: np.ndarray | None = None) -> Agreement:
    """`tokens` are those that our tokenizer makes of the sentence, if there is one."""
    library = "timm" if "architecture" in model.checkpoint.config else "transformers"
    if not all(map(importlib.util.find_spec, [library, "torch"])):
        return Agreement(library, None)
    net = model.encoder if model.head is None else (model.encoder >> model.head).init()
    x = _made_up(net) if tokens is None else tokens
    try:
        with warnings.catch_warnings(action="ignore"):
            run = _in_timm if library == "timm" else _in_transformers
            expected = run(model, x, tokens is not None)
    except Exception as error:  # it may be too old or too new for these files
        return Agreement(library, None, hindrance=f"that failed with {type(error).__name__}")
    is_picture = expected.ndim == 3  # whose channels come first there
    expected = np.moveaxis(expected, 0, -1) if is_picture else expected
    return Agreement.of(library, net(x), expected, "made-up inputs")


def _made_up(net: Network) -> np.ndarray:
    random = np.random.default_rng(0)
    if isinstance(net.dom, Array):
        return random.normal(size=net.dom.shape).astype(np.float32)
    count: int = expect_seq(net.dom).item.count  # type: ignore[union-attr, assignment]
    return random.integers(count // 2, count, 6)


def _as_batch(x: np.ndarray) -> Any:
    import torch

    return torch.tensor(np.moveaxis(x, -1, 0) if x.ndim == 3 else x.astype(np.int64))[None]


@contextlib.contextmanager
def _quietly(logging: Any) -> Iterator[None]:
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error(), logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def _in_transformers(model: Pretrained, x: np.ndarray, is_sentence: bool) -> np.ndarray:
    import transformers

    task = "ForImageClassification" if x.ndim == 3 else "ForSequenceClassification"
    load: Callable[..., Any] = getattr(
        transformers, "AutoModel" + task * (model.head is not None)
    ).from_pretrained
    folder, safely = model.checkpoint.folder, {"trust_remote_code": False, "local_files_only": True}
    with _quietly(transformers.logging):
        if is_sentence:
            cut = transformers.AutoTokenizer.from_pretrained(folder, **safely)
            sentence = SENTENCE.lower() if lowers_texts(model.checkpoint) else SENTENCE
            x = np.array(cut(sentence).input_ids)
        peer = load(folder, use_safetensors=True, **safely).float().eval()
        return peer(_as_batch(x))[0][0].detach().numpy()


def _in_timm(model: Pretrained, x: np.ndarray, _: bool) -> np.ndarray:
    import timm
    from safetensors.torch import load_file

    config = model.checkpoint.config
    sizes = {"num_classes": config.get("num_classes"), "in_chans": x.shape[-1]}
    peer: Any = timm.create_model(config["architecture"], **sizes | config.get("model_args", {}))
    peer.load_state_dict(load_file(model.checkpoint.weight_files()[0]))
    run = peer.eval().forward_features if model.head is None else peer.eval()
    return run(_as_batch(x))[0].detach().numpy()
