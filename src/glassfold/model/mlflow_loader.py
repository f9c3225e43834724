"""The module that MLflow calls to open an exported folder."""

from glassfold.model.bare import open_model
from glassfold.serve.frames import FrameModel


def _load_pyfunc(path: str) -> FrameModel:
    return FrameModel(open_model(path))
