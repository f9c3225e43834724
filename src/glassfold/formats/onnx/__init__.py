"""Imports and exports ONNX files.

The onnx package is optional, and `lowering` must run without JAX, so both are loaded only on use.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from glassfold.errors import require_extra
from glassfold.files import PathLike, check_writable
from glassfold.formats.endings import ONNX, check_ending, write_zipped_if_named

if TYPE_CHECKING:
    from glassfold.core.term import Network
    from glassfold.formats.onnx.checked import CheckedImport
    from glassfold.formats.onnx.pipelines.pipeline import OnnxPipeline


def to_onnx(
    net: Network, path: PathLike, *, lengths: bool = False, greedy: int | None = None
) -> None:
    """Write a network as an ONNX file, whose batch size and sequence lengths are dynamic.

    This needs the onnx package. The file is float32, unless it holds a float64 forest.

    Args:
        net: The network. It cannot hold a Python function as an activation.
        path: The file to write, such as "net.onnx" or "net.onnx.gz".
        lengths: Whether to add an input for the length of each sequence or tree. Without it, those
            of one batch are equally long.
        greedy: A number of steps. With it, an encoder–decoder is written as the unfold from a
            source to its tokens, of at most that many steps.

    Example:
        >>> import onnx
        >>> gf.to_onnx(gf.dense(2, "relu").init(gf.Array(4)), "net.onnx")
        >>> graph = onnx.load("net.onnx").graph
        >>> graph.input[0].name, graph.output[0].name
        ('input', 'output')
    """
    require_extra("onnx", "onnx")
    from glassfold.core.term import check_network
    from glassfold.formats.onnx.exporting.exporter import export_network

    check_network(net)
    check_ending(path, ONNX)
    check_writable(path)
    write_zipped_if_named(path, export_network(net, lengths=lengths, greedy=greedy))


def from_onnx(
    path: PathLike, *, batch_axis: int | None = 0, shape: Sequence[int] | None = None
) -> Network:
    """Import an ONNX file as an ordinary network on one example.

    This needs the onnx package. Where onnxruntime is installed and runs the file, the two are
    compared on a few made-up inputs, and a network that differs is refused.

    Args:
        path: The file to read.
        batch_axis: The inputs' axis of examples, or None if they have none. If the next axis is
            free, the input is a sequence. An input with one axis, of a fixed size, is one example
            if the graph combines its entries.
        shape: The shape of one example of a sole input, to fix it where the file leaves sizes free.

    Returns:
        A network that can be run, trained, explained and verified like any other. An example keeps
        the file's layout, so a PyTorch picture has its channels first. A classifier gives its
        scores, and not its label.

    Example:
        >>> gf.to_onnx(gf.layer([[2.0, 1.0]]), "net.onnx")  # 2x + 1
        >>> gf.from_onnx("net.onnx")([3.0]).tolist()
        [7.0]
    """
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.reading import read_at_axis

    return read_at_axis(path, batch_axis, shape)


def from_onnx_as_it_fits(path: PathLike, exact_indices: bool = False) -> Network:
    """Import an ONNX file as a network, inferring whether its inputs have a batch axis.

    With `exact_indices`, any number that becomes an index is read as the file reads it. Otherwise
    only a category's codes are, and the network stays continuous between them.
    """
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.reading import read_inferring_batch

    return read_inferring_batch(path, exact_indices)


def checked_from_onnx(
    path: PathLike, codes_as_numbers: bool, ones: Sequence[str] = ()
) -> CheckedImport:
    """Import an ONNX file for the command line, and check the network against onnxruntime.

    With `codes_as_numbers`, whole-number inputs become arrays and not tokens. The inputs named in
    `ones` are held at 1.
    """
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.reading import read_checked

    return read_checked(path, codes_as_numbers, ones)


def read_pipeline(path: PathLike) -> OnnxPipeline | None:
    """Read a file that a converter such as skl2onnx wrote for a table, or else return None."""
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.importing.protobuf import read_model
    from glassfold.formats.onnx.pipelines.pipeline import OnnxPipeline, takes_rows

    return OnnxPipeline(model, str(path)) if takes_rows(model := read_model(path)) else None
