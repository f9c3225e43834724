"""The module that MLflow calls to open an exported folder."""

from collections.abc import Mapping
from typing import Any, final

import pandas as pd

from glassfold.errors import GlassfoldError
from glassfold.model.bare import open_model
from glassfold.serve.frames import FrameModel


@final
class _Loaded(FrameModel):
    def predict(self, rows: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        from mlflow.exceptions import MlflowException

        try:
            return super().predict(rows, params)
        except GlassfoldError as error:  # MLflow's server shows only its own errors' messages
            raise MlflowException.invalid_parameter_value(str(error)) from error


def _load_pyfunc(path: str) -> FrameModel:
    return _Loaded(open_model(path))
