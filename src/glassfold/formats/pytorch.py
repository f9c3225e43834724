"""Imports a PyTorch module as a network, by way of PyTorch's own ONNX exporter."""

import bisect
import contextlib
import gc
import inspect
import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from glassfold.core.term import Network
from glassfold.errors import GlassfoldError, require_extra, whole_number
from glassfold.formats.onnx.checked import CheckedImport

Axes = list[int | None]  # an axis of each tensor, or None
_MOST_ROWS = 16
_LONGEST_TRIAL = 1024
_MANY_WEIGHTS = 2**22


def from_torch(module: Any, example: Any, *, batch_axis: int | None = None) -> Network:
    """Import a PyTorch module as a network, with its weights, as it runs in evaluation mode.

    The network is checked against the module on the example, and at other lengths. This needs the
    onnx and onnxscript packages. The module is left as it is.

    Args:
        module: A `torch.nn.Module` that treats each example of a batch on its own.
        example: One batch of inputs, as for `torch.onnx.export`: a tensor, a tuple of the
            arguments, or a dict of them by name. Whatever is no tensor is held at its value here.
        batch_axis: The tensors' axis of examples. By default it is found by running the module.

    Returns:
        A network on one example, which has each tensor without its batch axis, and a tuple for
        several. Integers are tokens, and so is a mask, with 1 for true. If the module takes other
        lengths than the example's, so does the network, wherever a term can say how.

    Example:
        >>> import torch
        >>> gf.from_torch(torch.nn.Linear(4, 2), torch.zeros(8, 4))
        <Network dense: Array(4) -> Array(2)>
    """
    return checked_from_torch(module, example, batch_axis).net


def checked_from_torch(module: Any, example: Any, batch_axis: int | None) -> CheckedImport:
    """Import a PyTorch module, and return the network with how closely it matches the module."""
    for package in ("torch", "onnx", "onnxscript"):
        require_extra(package, "torch")
    # These need the extra, which a user of the rest of glassfold may lack.
    import torch

    from glassfold.formats.onnx.importing.importer import Importer
    from glassfold.formats.onnx.importing.lengths import may_have_threshold
    from glassfold.formats.onnx.importing.protobuf import inline_functions
    from glassfold.formats.onnx.trying import compare_with_source

    if not isinstance(module, torch.nn.Module):
        raise GlassfoldError(
            "The first argument of gf.from_torch must be a torch.nn.Module, not "
            f"{type(module).__name__}."
        )
    name = type(module).__name__
    with _evaluating(module), _collecting_seldom():
        call, names, xs = _wrap_module(module, example)
        try:
            ys = call(*xs)
        except Exception as error:
            raise GlassfoldError(f"{name} does not run on this example: {error}") from error
        if not ys:
            raise GlassfoldError(
                f"{name} gives no tensor. To be imported, its forward method must return at least "
                "one."
            )
        if batch_axis is None:
            batch = _find_batch_axes(call, xs)
        else:
            batch = [whole_number("batch_axis", batch_axis, least=0)] * len(xs)
        if any(x.ndim <= axis for x, axis in zip(xs, batch, strict=True)):
            raise GlassfoldError(
                "Each tensor of the example must have an axis for the batch, but one has too few "
                "axes. Add that axis, or correct `batch_axis`."
            )
        # A graph of several examples shows that they are kept apart, even if it fixes their number.
        tried, xs = (_resize(xs, [*batch], rows) for rows in _batch_sizes(xs[0].shape[batch[0]]))
        if not _is_runnable(call, xs):
            raise GlassfoldError(
                f"{name} does not run on another number of examples (another batch size). The "
                "example must be a batch: if it is one input, give it an axis with "
                "`example[None]`."
            )
        time, other = _find_time_axes(call, xs, batch)
        graph, has_limit = _export(call, names, xs, time, name)
        graph = inline_functions(graph)
        importer = Importer(graph, name, keeps_lengths=True, keeps_modules=True)

        def import_and_compare(batches: Sequence[Any]) -> CheckedImport:
            read = importer.read(batch)
            trials = [(_as_arrays(some), _as_arrays(call(*some))) for some in batches]
            return CheckedImport(
                read.net, compare_with_source(read, trials, "PyTorch", "the example"), read.codes
            )

        if other is not None:
            # For a large module each trial takes longer than the export, so it gets only those
            # that could show something: `other` is the example too, at another length.
            is_small = sum(weight.numel() for weight in module.parameters()) < _MANY_WEIGHTS
            trials = [tried, other] if is_small else [other]
            if is_small or has_limit or may_have_threshold(graph):
                trials.append(_lengthen(call, _resize(other, [*batch], 1), time))
            with contextlib.suppress(GlassfoldError):
                return import_and_compare(trials)
            for given, x, axis in zip(importer.model.graph.input, xs, time, strict=True):
                if axis is not None:
                    given.type.tensor_type.shape.dim[axis].dim_value = x.shape[axis]
        try:
            return import_and_compare([tried])
        except GlassfoldError as error:
            raise GlassfoldError(str(error).replace("gf.from_onnx", "gf.from_torch")) from error


def run_module(module: Any, numbers: np.ndarray) -> np.ndarray:
    """Run a module on rows of numbers in evaluation mode, and return its first output."""
    with _evaluating(module):
        call, _, (batch,) = _wrap_module(module, numbers)
        return np.vstack([call(part)[0].reshape(len(part), -1).cpu() for part in batch.split(4096)])


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Put a module in evaluation mode for the block, without attention's fast path.

    That path gives other values at padding, and is not what gets exported.
    """
    import torch

    modes, attention = [(part, part.training) for part in module.modules()], torch.backends.mha
    was_fast = attention.get_fastpath_enabled()
    try:
        attention.set_fastpath_enabled(False)
        module.eval()
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        attention.set_fastpath_enabled(was_fast)
        for part, mode in modes:
            part.training = mode


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Put off garbage collection, which takes a tenth of an import among PyTorch's many objects."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _wrap_module(module: Any, example: Any) -> tuple[Any, list[str], list[Any]]:
    """Wrap a module so that it takes only tensors and returns a tuple of them.

    Return the wrapper, the names of its arguments, and the example's tensors.
    """
    import torch
    from torch.utils._pytree import tree_leaves

    given = list(example) if isinstance(example, tuple | list) else [example]
    by_name = dict(given.pop()) if given and isinstance(given[-1], Mapping) else {}
    declared = inspect.signature(module.forward).parameters.values()
    positional = [each.name for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
    unnamed = [*positional, *(f"input_{i}" for i in range(len(positional), len(given)))][
        : len(given)
    ]
    weight = next((w for w in module.parameters() if w.is_floating_point()), torch.zeros(()))

    def as_tensor(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        return torch.tensor(value, dtype=weight.dtype if value.dtype.kind == "f" else None)

    values = {k: as_tensor(v) for k, v in [*zip(unnamed, given, strict=True), *by_name.items()]}
    if not (names := [name for name, value in values.items() if torch.is_tensor(value)]):
        raise GlassfoldError(
            "The example must hold a tensor (one batch of the module's inputs), but it holds none."
        )

    class OnTensors(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            now = values | dict(zip(names, tensors, strict=True))
            ys = self.module(*(now[name] for name in unnamed), **{k: now[k] for k in by_name})
            return tuple(y for y in tree_leaves(ys) if torch.is_tensor(y))

    return OnTensors().eval(), names, [values[name].detach().to(weight.device) for name in names]


def _as_arrays(tensors: Sequence[Any]) -> list[np.ndarray]:
    return [tensor.cpu().numpy() for tensor in tensors]


def _resize(xs: list[Any], axes: Axes, size: int, first: int = 0) -> list[Any]:
    """Cut or repeat each tensor `xs[i]` to `size` along `axes[i]`, starting at index `first`."""
    import torch

    places = torch.arange(first, first + size, device=xs[0].device)
    return [
        x if axis is None else x.index_select(axis, places % x.shape[axis])
        for x, axis in zip(xs, axes, strict=True)
    ]


def _batch_sizes(count: int) -> tuple[int, int]:
    """Return two batch sizes: one to check the import at, and another for the ONNX export."""
    return min(count, _MOST_ROWS), 2 if count == 3 else 3


def _find_batch_axes(call: Any, xs: list[Any]) -> list[int]:
    """Find each input tensor's batch axis, along which the examples do not affect each other.

    An axis is tested by dropping its first entry. PyTorch's own sequence layers take time first by
    default, but their masks with the batch first.
    """
    import torch

    whole, ranks = call(*xs)[0], [x.ndim for x in xs]
    are_steps = [x.ndim > 1 + x.is_floating_point() for x in xs]  # of vectors, or of tokens
    for axes in ([0] * len(xs), [int(n > 2) for n in ranks], [*map(int, are_steps)]):
        with contextlib.suppress(Exception):
            if (count := xs[0].shape[axes[0]]) == 1:
                return axes
            rest = call(*_resize(xs, [*axes], count - 1, first=1))[0]
            parts = (whole.narrow(i, 1, n - 1) for i, n in enumerate(whole.shape) if n == count)
            if any(p.shape == rest.shape and torch.allclose(p, rest, 1e-3, 1e-4) for p in parts):
                return axes
    return [0] * len(xs)


def _find_time_axes(call: Any, xs: list[Any], batch: list[int]) -> tuple[Axes, list[Any] | None]:
    """Return each input tensor's time axis, and the inputs resized to another sequence length.

    If the module runs at no other length, the axes and the resized inputs are None.
    """
    rest = [[i for i in range(x.ndim) if i != axis] for x, axis in zip(xs, batch, strict=True)]
    leaders = [
        (x, axes)
        for x, axes in zip(xs, rest, strict=True)
        if len(axes) == 1 + x.is_floating_point()
    ]
    for leader, side in ((pair, side) for pair in leaders[:1] for side in (0, -1)):
        length = leader[0].shape[leader[1][side]]
        time = [
            axes[side] if 0 < len(axes) < 3 and x.shape[axes[side]] == length > 1 else None
            for x, axes in zip(xs, rest, strict=True)
        ]
        for size in (length + 3, length - 1) if length > 1 else ():
            if _is_runnable(call, other := _resize(xs, time, size)):
                return time, other
    return [None] * len(xs), None


def _lengthen(call: Any, xs: list[Any], time: Axes) -> list[Any]:
    """Repeat the example inputs along time, to the longest trial length that the module accepts.

    Some behaviour, such as a limited attention window, shows only on a long sequence.
    """
    length = max(x.shape[axis] for x, axis in zip(xs, time, strict=True) if axis is not None)
    if _is_runnable(call, longest := _resize(xs, time, _LONGEST_TRIAL)):
        return longest
    sizes = range(length + 1, _LONGEST_TRIAL)
    more = bisect.bisect(
        sizes, False, key=lambda size: not _is_runnable(call, _resize(xs, time, size))
    )
    return _resize(xs, time, length + more)


def _is_runnable(call: Any, xs: list[Any]) -> bool:
    with contextlib.suppress(Exception):
        return bool(call(*xs))
    return False


def _export(call: Any, names: list[str], xs: list[Any], time: Axes, name: str) -> tuple[Any, bool]:
    """Export a module to ONNX unoptimised, since the optimiser folds norms and ties weights.

    Also tell whether the module's own code tests the length, so that the graph is only for some.
    """
    import torch

    free = tuple(None if axis is None else {axis: torch.export.Dim.AUTO} for axis in time)
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()), torch.enable_grad():
            how: Any = {"dynamo": True, "optimize": False, "verbose": False, "input_names": names}
            program: Any = torch.onnx.export(call, tuple(xs), dynamic_shapes=(free,), **how)
        lengths = program.exported_program.range_constraints.values()
        return program.model_proto, any(each.upper < _LONGEST_TRIAL - 1 for each in lengths)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise GlassfoldError(
            f"PyTorch cannot export {name}: {cause}\nA module cannot be imported if it branches on "
            "the values of its input, as through `if x.sum() > 0`."
        ) from error
    finally:
        logging.disable(level)
