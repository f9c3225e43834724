"""A model of any task as a function from one DataFrame to another, which is what MLflow serves."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from glassfold.serve.forms import form_of
from glassfold.tasks.capabilities import GivesReasons

_REASONS = 4


class FrameModel:
    """`model` is a `Model`, whose package imports this one."""

    def __init__(self, model: Any) -> None:
        self.model, self.form = model, form_of(task := model._task)
        self.options: dict[str, Any] = {}  # of `predict`, with their defaults
        if isinstance(task, GivesReasons):
            self.options = {"reasons": _REASONS, "strict": False}
        if intervals := self.options and task.intervals:
            self.options["coverage"] = intervals.usual_coverage

    def predict(self, rows: pd.DataFrame, params: Mapping[str, Any] | None = None) -> pd.DataFrame:
        options = {**self.options, **(params or {})}
        if options.get("reasons") == 0:
            del options["reasons"]
        if len(rows) == 1 and all(map(_is_list_of_texts, rows.iloc[0])):
            rows = pd.DataFrame(rows.iloc[0].to_dict())  # MLflow takes a dict of those for one row
        if self.form.has_columns:
            answers = self.model.predict(rows, **options).to_frame()
        else:  # by the service's rules, so that no text is taken for a path
            values = self.form.as_data(rows[self.form.inputs[0].name].tolist())
            answers = self.model.predict(values, **options).to_frame().set_axis(rows.index)
        for name in answers.columns[answers.isna().any()]:  # so that JSON has null, and not NaN
            column = answers[name]
            answers[name] = (
                column.astype("Float64") if column.dtype == float else column.convert_dtypes()
            )
        return answers


def _is_list_of_texts(cell: object) -> bool:
    return isinstance(cell, list) and all(isinstance(item, str) for item in cell)
