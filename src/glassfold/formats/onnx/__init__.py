"""ONNX, in and out. The onnx package is an extra, so it is imported only on use."""

from collections.abc import Sequence

from glassfold.core.term import Network, check_network
from glassfold.errors import require_extra
from glassfold.files import PathLike, check_writable, write_atomically


def to_onnx(
    net: Network, path: PathLike, *, lengths: bool = False, greedy: int | None = None
) -> None:
    """Write a network as ONNX, in float32, with a free batch size first and free lengths.

    The sequences or trees of one batch are equally long, unless `lengths` adds an input for each
    one's length. With `greedy`, an encoder–decoder is written as the unfold from a source to its
    tokens, of at most that many steps.
    """
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.export import exported

    check_network(net)
    check_writable(path)
    write_atomically(path, exported(net, lengths=lengths, greedy=greedy))


def from_onnx(
    path: PathLike, *, batch_axis: int | None = 0, shape: Sequence[int] | None = None
) -> Network:
    """The network in an ONNX file, as an ordinary term on one example.

    `batch_axis` is the inputs' axis of examples, or None if they have none. If the next axis is
    free, the input is a sequence. `shape` fixes the shape of one example of a sole input. An input
    with one axis, of a fixed size, is one example if the graph combines its entries.
    """
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.importer import imported

    return imported(path, batch_axis, shape)


def from_onnx_as_it_fits(path: PathLike) -> Network:
    """For the commands, which are not told whether the inputs have a batch axis."""
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.importer import imported

    return imported(path, 0, None, is_guess=True)
