"""The keys that a request may have. One definition both checks and documents them."""

from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from glassfold.errors import GlassfoldError, unknown
from glassfold.serve import limits
from glassfold.serve.forms import Cell, Form, expecting, list_of
from glassfold.tasks.capabilities import (
    ContinuesTexts,
    Forecasts,
    GivesReasons,
    HasDomain,
    RanksTranslations,
)
from glassfold.tasks.protocol import Task

STRICTLY = ConfigDict(extra="forbid", strict=True)
_Names: Any = expecting(str | list[str], "a text, or a list of texts")
_Wording: Any = expecting(
    list[dict[str, Cell | list[Cell]]],
    "a list with an object for each [[reason]] of a wording file",
)
_Goal: Any = expecting(str | bool | float | list[float | None], 'a class, or a range "LOW:HIGH"')


class Key(NamedTuple):
    kind: Any
    description: str
    needs: Any = Task  # the capability that a task must have to take it


def _whole(most: int) -> Any:
    return Annotated[int, Field(ge=1, le=most)]


_ID = Key(Annotated[str, Field(max_length=256)], "Your name for this request, which is given back.")
_PREDICT = {
    "id": _ID,
    "reasons": Key(_whole(2**31), "How many main reasons to give for each row.", GivesReasons),
    "wording": Key(_Wording, "Your sentences and codes for the reasons.", GivesReasons),
    "strict": Key(bool, "Whether to leave each flagged row undecided.", GivesReasons),
    "coverage": Key(float, "Of a quantity's intervals; 0.9 by default.", GivesReasons),
    "future": Key(list_of(dict[str, Cell]), "The known columns over the horizon.", Forecasts),
    "tokens": Key(_whole(limits.TOKENS), "The most tokens to write for a row.", ContinuesTexts),
    "best": Key(_whole(limits.BEST), "How many translations to list.", RanksTranslations),
    "alignment": Key(bool, "Whether to give what each token attended to.", RanksTranslations),
}
_COUNTERFACTUAL = {
    "id": _ID,
    "row": Key(_whole(limits.ROWS), "Which row to change, from 1, if there are several."),
    "to": Key(_Goal, 'The class to reach, or a range such as "100:200".'),
    "margin": Key(float, "How far past the threshold, or into the range, to get."),
    "fixed": Key(_Names, "Columns that may not change."),
    "only_up": Key(_Names, "Columns that may not fall."),
    "only_down": Key(_Names, "Columns that may not rise."),
    "where": Key(_Names, 'Conditions that the new row must meet, such as "age>=60".'),
    "max_changes": Key(_whole(2**31), "The most columns that may change."),
    "count": Key(_whole(limits.COUNT), "How many counterfactuals to seek."),
    "timeout": Key(Annotated[float, Field(gt=0)], "The seconds to spend on each."),
    "step": Key(_whole(2**31), "How many steps ahead the row is forecast.", Forecasts),
}


class RequestKeys:
    """The keys that one route takes, for one model."""

    def __init__(self, keys: dict[str, Key], task: Task, form: Form) -> None:
        self._task, self._keys = task, keys
        fields: dict[str, Any] = {
            name: (key.kind, Field(None, description=key.description))
            for name, key in keys.items()
            if isinstance(task, key.needs)
        }
        rows = list_of(form.row), Field(min_length=1, description="The inputs.")
        self.model = create_model("Request", __config__=STRICTLY, rows=rows, **fields)

    def checked(self, document: dict[str, Any]) -> dict[str, Any]:
        """Return the request without the keys that are null, or refuse it."""
        request = {name: value for name, value in document.items() if value is not None}
        for name in request.keys() - (known := self.model.model_fields).keys():
            if name in self._keys:
                self._keys[name].needs.require(self._task, f"The key {name}")
            if "rows" not in request:
                raise GlassfoldError('The request must have the key "rows", with a list of rows.')
            raise unknown("key", name[:80], known)
        for rows in (request.get("rows"), request.get("future")):
            limits.check_size(len(rows) if isinstance(rows, list) else 0, limits.ROWS, "rows")
        validate(self.model, request)
        return request


def validate(model: type[BaseModel], document: dict[str, Any]) -> None:
    """Refuse a document that does not fit, and name its first fault."""
    try:
        model.model_validate(document)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        first, *rest = fault["loc"]
        place = str(first)[:80] + "".join(f"[{repr(step)[:80]}]" for step in rest)
        raise GlassfoldError(f"{place}: {fault['msg']}.") from None


def keys_by_route(task: Task, form: Form) -> dict[str, RequestKeys]:
    """Return the keys of each route that this task offers."""
    routes = {"/predict": RequestKeys(_PREDICT, task, form)}
    if isinstance(task, HasDomain):
        routes["/counterfactual"] = RequestKeys(_COUNTERFACTUAL, task, form)
    return routes
