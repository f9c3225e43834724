"""Reading an ONNX file as a network, and comparing the two in onnxruntime."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from glassfold.core.term import Network
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike
from glassfold.formats.agreement import Agreement
from glassfold.formats.onnx.checked import CheckedImport
from glassfold.formats.onnx.exporting.exporter import restore_network
from glassfold.formats.onnx.importing.importer import ImportedGraph, Importer
from glassfold.formats.onnx.importing.inputs import add_missing_flags
from glassfold.formats.onnx.importing.protobuf import read_model
from glassfold.formats.onnx.trying import compare_with_onnxruntime

T = TypeVar("T")


def read_at_axis(path: PathLike, batch_axis: int | None, shape: Sequence[int] | None) -> Network:
    def read(importer: Importer) -> Network:
        return _check_import(importer, importer.read_at_axis(batch_axis, shape))

    return (
        _import_or_restore(path, read)
        if batch_axis == 0 and shape is None
        else read(_importer(path))
    )


def read_inferring_batch(path: PathLike, exact_indices: bool) -> Network:
    def read(importer: Importer) -> Network:
        importer = replace(importer, exact_indices=exact_indices)
        return _check_import(importer, importer.read_inferring_batch())

    return _import_or_restore(path, read)


def read_checked(path: PathLike, codes_as_numbers: bool, ones: Sequence[str]) -> CheckedImport:
    def import_and_compare(importer: Importer) -> CheckedImport:
        blanks = add_missing_flags(importer.model) if codes_as_numbers else {}
        model, read = importer.model, importer.read_inferring_batch()
        entries = model.metadata_props if model.producer_name == "glassfold" else []
        metadata = {entry.key: entry.value for entry in entries}
        return CheckedImport(
            read.net, compare_with_onnxruntime(model, read, ones), read.codes, blanks, metadata
        )

    if codes_as_numbers or ones:
        return import_and_compare(_importer(path, codes_as_numbers, ones))
    if isinstance(result := _import_or_restore(path, import_and_compare), CheckedImport):
        return result
    return CheckedImport(result, Agreement("the file", 0.0, "exporting it again"))


def _check_import(importer: Importer, read: ImportedGraph) -> Network:
    """Return the network, or refuse it if it differs from onnxruntime's run of the file."""
    compare_with_onnxruntime(importer.model, read)
    return read.net


def _importer(path: PathLike, codes_as_numbers: bool = False, ones: Sequence[str] = ()) -> Importer:
    return Importer(read_model(path), str(path), codes_as_numbers, ones)


def _import_or_restore(path: PathLike, read: Callable[[Importer], T]) -> T | Network:
    """Import an ONNX file with `read`.

    If that fails, and glassfold exported the file, return the network that is stored in its
    metadata.
    """
    importer = _importer(path)
    try:
        return read(importer)
    except GlassfoldError:
        if (
            net := restore_network(_importer(path).model)
        ) is None:  # afresh, since reading fixes sizes
            raise
        return net
