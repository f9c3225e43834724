"""Recognises the model files of other libraries by their first bytes."""

import re
from typing import NamedTuple

from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, unzipped

_SAVE_XGBOOST = 'Load the model in XGBoost, and call save_model("model.json").'


class ForeignFile(NamedTuple):
    """A kind of file that another library writes."""

    library: str | None  # whose trees it holds
    description: str
    remedy: str | None = None  # if glassfold cannot read it

    def error(self, path: PathLike) -> GlassfoldError:
        """Return the error for a place where a file of this kind will not do."""
        if self.remedy is not None:
            return GlassfoldError(
                f"{path} is {self.description}, which glassfold does not read. {self.remedy}"
            )
        return GlassfoldError(
            f"{path} is {self.description}, but a glassfold model file is needed here. Make one "
            f"with: glassfold import {path} --data DATA --target COLUMN --out MODEL"
        )


_KINDS = {
    rb'\s*\{.{0,200}"learner"|\{[LlIiU]\x07learner': ForeignFile("XGBoost", "an XGBoost model"),
    rb"\s*tree\s+version=v": ForeignFile("LightGBM", "a LightGBM model"),
    rb'\s*\{\s*"((ctr_data|features_info|model_info|oblivious_trees|scale_and_bias)"'
    rb'|trees":\s*\[\s*\{\s*"(left|right|split)")': ForeignFile("CatBoost", "a CatBoost model"),
    rb"CBM1": ForeignFile(
        "CatBoost",
        "a CatBoost model in its binary format",
        'Load it in CatBoost, and call save_model("model.json", format="json").',
    ),
    rb"\s*(<\?xml[^>]*>\s*)?<PMML": ForeignFile(
        None, "a model in PMML", "Save it in the format of the library that trained it, or as ONNX."
    ),
    rb"\x80[\x02-\x05][\x95c}(\]]|x[\x01\x5e\x9c\xda]": ForeignFile(  # joblib may compress one
        None,
        "a pickle",
        "Loading one can run code. If you trust it, load it in Python and give the result to "
        "gf.import_model.",
    ),
    rb'\s*\[\s*\{\s*"nodeid"|\s*booster\[0\]:': ForeignFile(
        "XGBoost", "a dump of XGBoost's trees without the rest of the model", _SAVE_XGBOOST
    ),
    rb'\s*\{\s*"name":\s*"tree",\s*"version"': ForeignFile(
        "LightGBM",
        "a dump of a LightGBM model as JSON",
        'Save the model as text, with save_model("model.txt").',
    ),
    rb"binf|.{0,80}[a-z]:[a-z]+[\x04-\x08](gbtree|dart|gblinear)": ForeignFile(
        "XGBoost",
        "an XGBoost model in the old binary format",
        f"{_SAVE_XGBOOST} That needs an XGBoost before 3.1.",
    ),
}


def foreign_kind(path: PathLike) -> ForeignFile | None:
    """Return what kind of file this is, if another library wrote it."""
    with unzipped(path) as file:
        start = file.read(1024)
    # Without its zeros and byte order mark, UTF-16 looks like UTF-8.
    start = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff")
    return next((kind for sign, kind in _KINDS.items() if re.match(sign, start, re.DOTALL)), None)
