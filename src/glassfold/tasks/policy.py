"""What a model remembers of the claims that it was made to keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, final

from glassfold.core.term import Network
from glassfold.drawing.markup import figure
from glassfold.errors import aligned
from glassfold.tasks.protocol import Task
from glassfold.tasks.records import from_json, to_json

_REFERENCE = "reference."


class Reference(NamedTuple):
    """The other model of a claim `agrees_with`."""

    task: Task
    net: Network
    trained_on: tuple[str, ...]  # the columns of its training table


@final
@dataclass(frozen=True)
class Policy:
    """`claims` are the tables of a claims file. `references` and `effects` go by a claim's name.

    An effect has the `rows` on which it was measured, the rows that the claim `acts_on`, the
    `changed_decisions`, and the `cost` by which the `metric` got worse. Of a claim that was trained
    in, the cost `is_estimate`, and the two counts are None.
    """

    claims: tuple[Mapping[str, Any], ...] = ()
    references: Mapping[str, Reference] = field(default_factory=dict)
    effects: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def listed(self) -> list[dict[str, Any]]:
        return [{**claim, **self.effects.get(claim["name"], {})} for claim in self.claims]

    def describe(self) -> str:
        """Return a table of what each claim does and costs."""
        if not self.effects:
            return ""
        first = next(iter(self.effects.values()))
        metric = first["metric"] if first["metric"] == "accuracy" else first["metric"].upper()
        table = [["claim", "rows tried", "acts on", "changed decisions", f"cost in {metric}"]]
        for name, effect in self.effects.items():
            counts = (effect[key] for key in ("rows", "acts_on", "changed_decisions"))
            cost = _spelt(effect["cost"], first["metric"]) + "*" * effect["is_estimate"]
            table.append([name, *("trained in" if n is None else f"{n:,}" for n in counts), cost])
        is_quantity = first["metric"] == "rmse"
        lines = aligned([line[:3] + line[3 + is_quantity :] for line in table])
        has_estimate = any(effect["is_estimate"] for effect in self.effects.values())
        return lines + "\n* An estimate: what the order costs the boosting baseline." * has_estimate

    @property
    def networks(self) -> dict[str, Network]:
        return {f"{_REFERENCE}{i}": each.net for i, each in enumerate(self.references.values())}

    def to_json(self) -> dict[str, Any]:
        tasks = [[name, to_json(r.task), r.trained_on] for name, r in self.references.items()]
        return {"claims": self.claims, "references": tasks, "effects": [*self.effects.items()]}

    @staticmethod
    def from_json(saved: Mapping[str, Any] | None, networks: Mapping[str, Network]) -> "Policy":
        if saved is None:
            return NO_POLICY
        references = {
            name: Reference(from_json(task), networks[f"{_REFERENCE}{i}"], tuple(columns))
            for i, (name, task, columns) in enumerate(saved["references"])
        }
        return Policy(tuple(saved["claims"]), references, dict(saved["effects"]))


def _spelt(cost: float, metric: str) -> str:
    return figure(cost) if metric == "rmse" else f"{cost:z.4f}".replace("-", "−")


NO_POLICY = Policy()
