"""Checks an imported model against the library that saved it, on the same texts or pictures.

Each side does its own preprocessing. The preprocessed inputs are compared for every example, which
is cheap. The outputs depend only on those inputs, so they are compared for just a few examples.
"""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from glassfold.core.term import Network
from glassfold.core.types import Array, atoms, map_atoms
from glassfold.errors import GlassfoldError, counted
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.parts import Pretrained
from glassfold.formats.pretrained.sentences import encoder_settings, lowers_texts
from glassfold.formats.pretrained.settings import is_bare_tokenizer, refuse_unknown
from glassfold.ndarrays import Floats

_SENTENCE = "It isn't a Bad film: the naïve, unhurried 1970s plot works!"
_ODD_TEXTS = ["", "  Two\tspaces,  a LINE\nbreak ", "映画 ﬁlm Ünï 😀 [SEP] </s> 3.5%"]
_RUN = 3  # how many of the user's examples are run through both networks
_MOST_TOKENS_RUN = 1024  # attention takes memory as the square of the length
SAFELY = {"trust_remote_code": False, "local_files_only": True}


class SourceFailed(Exception):
    """The library that saved a checkpoint could not run it, perhaps being too old or too new."""


class Tokenized(NamedTuple):
    """The texts on which an import is checked, and the tokens that glassfold made of each."""

    texts: Sequence[Any]  # each is a text, or a pair of them
    tokens: Sequence[Any]  # each is an array, or a pair of the tokens and their types
    capacity: int  # the most tokens that the network has positions for


def made_up_texts(longest: int) -> list[str]:
    """Return texts to test a tokenizer on.

    The first is plain, and the second has more than `longest` tokens.
    """
    return [_SENTENCE, f"{_SENTENCE} " * (longest // 8 + 1), *_ODD_TEXTS]


def made_up_pairs(longest: int) -> list[tuple[str, str]]:
    """Return as many pairs of texts. In the second, the two together must be cut."""
    plain, long, *odd = made_up_texts(longest)
    return [(odd[1], plain), (long[: len(long) // 8], long), *zip(odd, odd[::-1], strict=True)]


def check_texts(model: Pretrained, given: Tokenized | None) -> Agreement:
    """Compare an imported text model with the library that saved it, and refuse it if they differ.

    It is also refused if it has unknown settings and that library cannot be run. With no tokenizer,
    random tokens are used.
    """
    has_same_tokens = given is None or _check_tokens(model.checkpoint, given)
    agreement = _check_text_outputs(model, given if has_same_tokens or model.run_file else None)
    if agreement.difference is None or not has_same_tokens:
        _refuse_unchecked(model)
    return agreement


def _check_text_outputs(model: Pretrained, given: Tokenized | None) -> Agreement:
    net = _compared_part(model)
    if given is None:
        xs, inputs = [map_atoms(_made_up_tokens, net.dom)], "made-up tokens"
    else:
        of_data = given.tokens[len(made_up_texts(0)) :]
        some = (x for x in [*given.tokens[:2], *of_data[:_RUN]] if all(map(len, atoms(x))))
        xs = [map_atoms(lambda tokens: tokens[:_MOST_TOKENS_RUN], x) for x in some]
        inputs = _describe_inputs(len(of_data), "text")
    source, needed = ("onnxruntime",) * 2 if model.run_file else ("transformers", "torch")
    if not is_installed(source, needed):
        return Agreement(source, None)
    try:
        with running_source():
            run = model.run_file or _load_in_transformers(model, f"For{model.job}")
            expected = [run(x) for x in xs]
    except SourceFailed as failure:
        return Agreement(source, None, hindrance=str(failure))
    return Agreement.of(source, [net(x) for x in xs], expected, inputs)


def _made_up_tokens(dom: Any) -> np.ndarray:
    return np.random.default_rng(0).integers(dom.item.count // 2, dom.item.count, 6)


def _check_tokens(checkpoint: Checkpoint, given: Tokenized) -> bool:
    """Refuse the import if transformers tokenizes any text differently from glassfold.

    Return whether the comparison could be made.
    """
    if not is_installed("transformers"):
        return False
    stated = encoder_settings(checkpoint).get("max_seq_length")
    texts = [map_atoms(lambda t: t.encode(errors="replace").decode(), x) for x in given.texts]
    try:
        with running_source(), quiet_transformers() as transformers:
            kind = "PreTrainedTokenizerFast" if is_bare_tokenizer(checkpoint) else "AutoTokenizer"
            tokenizer = getattr(transformers, kind).from_pretrained(checkpoint.folder, **SAFELY)
            if lowers_texts(checkpoint):
                _lower_first(tokenizer.backend_tokenizer)
            limit = min(given.capacity, stated or tokenizer.model_max_length)
            # Its version 5 no longer gives the types of a plain tokenizer.json unless it is asked.
            typed = {"return_token_type_ids": isinstance(given.tokens[0], tuple) or None}
            encoded = tokenizer(texts, truncation=True, max_length=limit, **typed)
    except SourceFailed:
        return False
    for row, (text, ours) in enumerate(zip(given.texts, given.tokens, strict=True)):
        theirs = [encoded[key][row] for key in ("input_ids", "token_type_ids") if key in encoded]
        if [part.tolist() for part in atoms(ours)] != theirs[: len([*atoms(ours)])]:
            raise GlassfoldError(
                f"The imported tokenizer differs from that of transformers on the text "
                f"{map_atoms(lambda part: part[:60], text)!r}, so {checkpoint.name} was refused."
            )
    return True


def _lower_first(tokenizer: Any) -> None:
    """Make a tokenizer lowercase all but its special tokens, as sentence-transformers does."""
    from tokenizers import normalizers

    steps = [normalizers.Lowercase(), tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])


def check_pictures(
    model: Pretrained, pairs: Iterable[tuple[Image.Image, Floats]] | None
) -> Agreement:
    """Compare an imported image model with the library that saved it, and refuse it if they differ.

    Each pair is an original picture and glassfold's preprocessed pixels. With no pairs, the pixels
    are made up.
    """
    if (agreement := _check_picture_outputs(model, pairs)).difference is None:
        _refuse_unchecked(model)
    return agreement


def _refuse_unchecked(model: Pretrained) -> None:
    refuse_unchecked(model.checkpoint, model.unknown_settings)


def refuse_unchecked(checkpoint: Checkpoint, unknown: Sequence[str]) -> None:
    """Refuse a model that could not be compared with its source, if it has unknown settings."""
    remedy = "Where transformers can run the model, the import is checked against that instead. "
    refuse_unknown(checkpoint, unknown, remedy)


def _check_picture_outputs(
    model: Pretrained, pairs: Iterable[tuple[Image.Image, Floats]] | None
) -> Agreement:
    source = "timm" if "architecture" in model.checkpoint.config else "transformers"
    if not is_installed(source, "torch"):
        return Agreement(source, None)
    net, xs, count = _compared_part(model), list[Floats](), 0
    try:
        with running_source():
            run, prepare = (_load_in_timm if source == "timm" else _load_with_processor)(model)
        for count, (picture, ours) in enumerate(pairs or (), 1):
            with running_source():
                theirs = np.moveaxis(np.asarray(prepare(picture)), 0, -1)
            Agreement.of(source, ours, theirs, "a picture of {} × {}".format(*picture.size))
            xs += [theirs] * (count <= len(made_up_pictures()) + _RUN)
        if pairs is None and isinstance(net.dom, Array):
            xs = [np.random.default_rng(0).normal(size=net.dom.shape).astype(np.float32)]
        with running_source():
            ys = [run(np.moveaxis(x, -1, 0)) for x in xs]
    except SourceFailed as failure:
        return Agreement(source, None, hindrance=str(failure))
    expected = [np.moveaxis(y, 0, -1) if y.ndim == 3 else y for y in ys]
    inputs = (
        _describe_inputs(count - len(made_up_pictures()), "picture") if count else "made-up inputs"
    )
    return Agreement.of(source, [net(x) for x in xs], expected, inputs)


@functools.cache
def made_up_pictures() -> list[Image.Image]:
    """Return a wide picture that most models shrink, and a tall one that they enlarge."""
    random, shapes = np.random.default_rng(0), [(301, 452, 3), (47, 30, 3)]
    return [Image.fromarray(random.integers(256, size=shape, dtype=np.uint8)) for shape in shapes]


def _describe_inputs(count: int, noun: str) -> str:
    return f"made-up {noun}s" + f" and {counted(count, noun)} of the data" * bool(count)


def is_installed(*packages: str) -> bool:
    return all(map(importlib.util.find_spec, packages))


def _compared_part(model: Pretrained) -> Network:
    return model.encoder if model.head is None else (model.encoder >> model.head).init()


@contextlib.contextmanager
def running_source() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # its errors have no class in common
        raise SourceFailed(f"that failed with {type(error).__name__}") from error


@contextlib.contextmanager
def quiet_transformers() -> Iterator[Any]:
    import transformers

    logging = transformers.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error(), logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def on_one_example(module: Callable[..., Any]) -> Callable[[Any], Floats]:
    import torch

    def run(x: Any) -> Floats:
        parts = (part.astype(np.int64) if part.dtype.kind == "i" else part for part in atoms(x))
        with torch.no_grad():
            return module(*(torch.tensor(part)[None] for part in parts))[0].numpy()

    return run


def _load_in_transformers(model: Pretrained, head: str) -> Callable[[np.ndarray], Floats]:
    with quiet_transformers() as transformers:
        kind = getattr(transformers, "AutoModel" + head * (model.head is not None))
        peer = kind.from_pretrained(model.checkpoint.folder, use_safetensors=True, **SAFELY)
    peer = peer.float().eval()

    def outputs(batch: Any, types: Any = None) -> Any:
        import torch

        found = peer(batch) if types is None else peer(batch, token_type_ids=types)
        return torch.stack(found[:2], -1) if "start_logits" in found else found[0]

    return on_one_example(outputs)


def _load_with_processor(model: Pretrained) -> tuple[Callable[[np.ndarray], Floats], Any]:
    """Return functions that run the model and that preprocess a picture, both by transformers."""

    @functools.cache
    def processor() -> Any:
        with quiet_transformers() as transformers:
            # The other backend rounds each pixel in its own way, and needs torchvision.
            load = transformers.AutoImageProcessor.from_pretrained
            return load(model.checkpoint.folder, use_fast=False, **SAFELY)

    def prepare(picture: Image.Image) -> Floats:
        return processor()(picture)["pixel_values"][0]

    return _load_in_transformers(model, "ForImageClassification"), prepare


def _load_in_timm(model: Pretrained) -> tuple[Callable[[np.ndarray], Floats], Any]:
    """Return functions that run the model and that preprocess a picture, both by timm."""
    import timm

    peer: Any = timm.create_model(f"local-dir:{model.checkpoint.folder}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(peer))
    return on_one_example(peer.forward_features if model.head is None else peer), prepare
