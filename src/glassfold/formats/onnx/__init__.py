"""ONNX, in and out. The onnx package is an extra, and `lowering` must run without JAX, so both are
imported only on use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from glassfold.errors import GlassfoldError, require_extra
from glassfold.files import PathLike, check_writable
from glassfold.formats.endings import ONNX, check_ending, write_zipped_if_named

if TYPE_CHECKING:
    from glassfold.core.term import Network
    from glassfold.formats.agreement import Agreement
    from glassfold.formats.onnx.importing.importer import Importer, Read

T = TypeVar("T")


def to_onnx(
    net: Network, path: PathLike, *, lengths: bool = False, greedy: int | None = None
) -> None:
    """Write a network as ONNX, in float32, with a free batch size first and free lengths.

    This needs the onnx package.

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
    from glassfold.formats.onnx.exporting.exporter import exported

    check_network(net)
    check_ending(path, ONNX)
    check_writable(path)
    write_zipped_if_named(path, exported(net, lengths=lengths, greedy=greedy))


def from_onnx(
    path: PathLike, *, batch_axis: int | None = 0, shape: Sequence[int] | None = None
) -> Network:
    """The network in an ONNX file, as an ordinary term on one example.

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
        the file's layout, so a PyTorch picture has its channels first.

    Example:
        >>> gf.to_onnx(gf.layer([[2.0, 1.0]]), "net.onnx")  # 2x + 1
        >>> gf.from_onnx("net.onnx")([3.0]).tolist()
        [7.0]
    """

    def read(importer: Importer) -> Network:
        return _tried(importer, importer.at_axis(batch_axis, shape))

    return _or_as_it_was(path, read) if batch_axis == 0 and shape is None else read(_importer(path))


def from_onnx_as_it_fits(path: PathLike) -> Network:
    """For the commands, which are not told whether the inputs have a batch axis."""
    return _or_as_it_was(path, lambda importer: _tried(importer, importer.as_it_fits()))


def _tried(importer: Importer, read: Read) -> Network:
    """Give the network, unless it differs from onnxruntime's run of the file."""
    from glassfold.formats.onnx.trying import in_onnxruntime

    in_onnxruntime(importer.model, read)
    return read.net


def _importer(path: PathLike, codes_as_numbers: bool = False, ones: Sequence[str] = ()) -> Importer:
    require_extra("onnx", "onnx")
    from glassfold.formats.onnx.importing.importer import Importer
    from glassfold.formats.onnx.importing.protobuf import read_model

    return Importer(read_model(path), str(path), codes_as_numbers, ones)


def _or_as_it_was(path: PathLike, read: Callable[[Importer], T]) -> T | Network:
    importer = _importer(path)
    try:
        return read(importer)
    except GlassfoldError:
        from glassfold.formats.onnx.exporting.exporter import as_it_was

        if (net := as_it_was(_importer(path).model)) is None:  # afresh, since reading fixes sizes
            raise
        return net


class Checked(NamedTuple):
    net: Network
    agreement: Agreement | None
    codes: Mapping[int, int] = {}  # for each input number that is looked up, among how many
    blanks: Mapping[int, int] = {}  # for each that may be blank, the later one that flags that
    metadata: Mapping[str, str] = {}  # of a file that we wrote


def checked_from_onnx(path: PathLike, codes_as_numbers: bool, ones: Sequence[str] = ()) -> Checked:
    """As the commands read it, and tried in onnxruntime."""
    from glassfold.formats.agreement import Agreement

    def checked(importer: Importer) -> Checked:
        from glassfold.formats.onnx.importing.inputs import with_flags_for_blanks
        from glassfold.formats.onnx.trying import in_onnxruntime

        blanks = with_flags_for_blanks(importer.model) if codes_as_numbers else {}
        model, read = importer.model, importer.as_it_fits()
        own = model.metadata_props if model.producer_name == "glassfold" else []
        metadata = {entry.key: entry.value for entry in own}
        return Checked(read.net, in_onnxruntime(model, read, ones), read.codes, blanks, metadata)

    if codes_as_numbers or ones:
        return checked(_importer(path, codes_as_numbers, ones))
    if isinstance(found := _or_as_it_was(path, checked), Checked):
        return found
    return Checked(found, Agreement("the file", 0.0, "exporting it again"))
