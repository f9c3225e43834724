"""Reading an ONNX file as a network, and comparing the two in onnxruntime."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from glassfold.core.term import Network
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.formats.agreement import Agreement
from glassfold.formats.onnx.checked import Checked
from glassfold.formats.onnx.exporting.exporter import as_it_was
from glassfold.formats.onnx.importing.importer import Importer, Read
from glassfold.formats.onnx.importing.inputs import with_flags_for_blanks
from glassfold.formats.onnx.importing.protobuf import read_model
from glassfold.formats.onnx.trying import in_onnxruntime

T = TypeVar("T")


def read_at_axis(path: PathLike, batch_axis: int | None, shape: Sequence[int] | None) -> Network:
    def read(importer: Importer) -> Network:
        return _tried(importer, importer.at_axis(batch_axis, shape))

    return _or_as_it_was(path, read) if batch_axis == 0 and shape is None else read(_importer(path))


def read_as_it_fits(path: PathLike) -> Network:
    return _or_as_it_was(path, lambda importer: _tried(importer, importer.as_it_fits()))


def read_checked(path: PathLike, codes_as_numbers: bool, ones: Sequence[str]) -> Checked:
    def checked(importer: Importer) -> Checked:
        blanks = with_flags_for_blanks(importer.model) if codes_as_numbers else {}
        model, read = importer.model, importer.as_it_fits()
        entries = model.metadata_props if model.producer_name == "glassfold" else []
        metadata = {entry.key: entry.value for entry in entries}
        return Checked(read.net, in_onnxruntime(model, read, ones), read.codes, blanks, metadata)

    if codes_as_numbers or ones:
        return checked(_importer(path, codes_as_numbers, ones))
    if isinstance(result := _or_as_it_was(path, checked), Checked):
        return result
    return Checked(result, Agreement("the file", 0.0, "exporting it again"))


def _tried(importer: Importer, read: Read) -> Network:
    """Return the network, or refuse it if it differs from onnxruntime's run of the file."""
    in_onnxruntime(importer.model, read)
    return read.net


def _importer(path: PathLike, codes_as_numbers: bool = False, ones: Sequence[str] = ()) -> Importer:
    return Importer(read_model(path), str(path), codes_as_numbers, ones)


def _or_as_it_was(path: PathLike, read: Callable[[Importer], T]) -> T | Network:
    """Read the file. If that fails and glassfold wrote it, return the network that it stores."""
    importer = _importer(path)
    try:
        return read(importer)
    except GlassfoldError:
        if (net := as_it_was(_importer(path).model)) is None:  # afresh, since reading fixes sizes
            raise
        return net
