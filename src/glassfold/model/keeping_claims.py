"""Training and repairing a table model, so that it keeps the claims of a file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from glassfold.core.precision import SINGLE
from glassfold.core.primitives.weighted import precision_of
from glassfold.data.kinds import Data
from glassfold.data.readers.toml import Entries
from glassfold.data.schema.columns import NumberColumn
from glassfold.data.schema.targets import Classes
from glassfold.errors import GlassfoldError
from glassfold.review.parts import ModelParts
from glassfold.review.policy.claims import NamedClaim, claims_of, policy_of, read_claims
from glassfold.review.policy.distilling import Distilled
from glassfold.review.policy.effects import estimate_costs, measure_effects
from glassfold.review.policy.enforcing import Enforcer
from glassfold.review.policy.rules import Relation
from glassfold.review.validation.profile import Profile
from glassfold.tasks.options import Options
from glassfold.tasks.policy import Policy, Reference
from glassfold.tasks.protocol import Examples, Learnt, Setup
from glassfold.tasks.table.learning import bagged_name
from glassfold.tasks.table.networks.mlp import RECIPE
from glassfold.tasks.table.roles import with_threshold
from glassfold.tasks.table.steps import base_of
from glassfold.tasks.table.task import TableTask


class Training(NamedTuple):
    """A table's training, with claims that have been checked against its columns."""

    setup: Setup
    enforcer: Enforcer
    orders: list[Relation]  # those that the network itself learns to keep

    @staticmethod
    def of(data: Any, options: Options, claims: Sequence[NamedClaim]) -> "Training":
        others = [claim.reference.task for claim in claims if claim.reference]
        layouts = [task.layout for task in others if isinstance(task, TableTask)]
        setup = TableTask.set_up(data, options, layouts)
        task = setup.task
        assert isinstance(task, TableTask)
        enforcer = Enforcer(task, data.names, claims, SINGLE)
        # Trees alone lose less, and are done sooner, if an order is learnt from them afterwards.
        can_learn = bagged_name(options) not in (None, "forest")
        orders = _trainable_orders(task, enforcer.relations) if can_learn else []
        return Training(setup, enforcer, orders)

    def learn(self, plainly: Callable[[], Learnt]) -> tuple[Learnt, Callable[[], Policy]]:
        """Return the trained model, and a function that measures what its claims do."""
        setup, enforcer, task = self.setup, self.enforcer, self.enforcer.task
        roles = task.roles
        for order in self.orders:
            is_positive = order.label == getattr(task.target, "positive_class", 0)
            kind = "increasing" if (order.direction > 0) == is_positive else "decreasing"
            roles = replace(
                roles, **{kind: (*dict.fromkeys(getattr(roles, kind) + order.columns),)}
            )
        fitted, net, history = setup.learn(roles) if setup.learn else plainly()
        assert isinstance(fitted, TableTask)
        promised = [each for each in enforcer.relations if _is_option(task, each)]
        built, without, known = enforcer.enforce(
            Distilled(fitted, net), setup.train.xs, [*dict.fromkeys(self.orders + promised)]
        )

        def policy() -> Policy:
            names = [claim.name for claim in enforcer.claims]
            estimates = estimate_costs(fitted, setup.folded, [o for o in known if o.claim in names])
            added = [*dict.fromkeys(r.claim for r in enforcer.relations if r not in known)]
            effects = measure_effects(built, added, without, names, setup.test, estimates)
            return policy_of(enforcer.claims, effects)

        return Learnt(*built, history), policy


def _is_option(task: TableTask, relation: Relation) -> bool:
    """Tell whether the options --increasing and --decreasing train for this order."""
    is_positive = relation.label == getattr(task.target, "positive_class", 0)
    direction = task.roles.direction(relation.columns[0]) * (1 if is_positive else -1)
    return relation.direction == direction != 0 and (is_positive or task.target.outputs == 2)


def _trainable_orders(task: TableTask, relations: Sequence[Relation]) -> list[Relation]:
    """Return the orders that the options --increasing and --decreasing could have given."""
    target, orders = task.target, [each for each in relations if each.direction]
    numbers = {column.name for column in task.columns if isinstance(column, NumberColumn)}
    plain = [
        order
        for order in orders
        if not order.conditions and order.columns[0] in numbers
        if target.outputs <= 2 or order.label == target.positive_class
    ]
    opposed = {(order.columns, -order.direction) for order in plain}
    return [order for order in plain if (order.columns, order.direction) not in opposed]


def repair(
    model: ModelParts,
    data: Data,
    claims: Entries | None,
    threshold: float | None,
    costs: Sequence[float] | str | None,
    load: Callable[[Any], Reference],
) -> ModelParts:
    """Implement `Model.repair`. A claim replaces a remembered one of the same name."""
    if not isinstance(task := model.task, TableTask):
        raise GlassfoldError(f"Only a table model can be repaired, and this is {task.title}'s.")
    if claims is None and threshold is None and costs is None:
        raise GlassfoldError("Say what to repair: give --claims, --threshold or --costs.")
    if threshold is not None or costs is not None:
        if not isinstance(task.target, Classes):
            raise GlassfoldError(
                f"A threshold is for classes, but the target {task.target.name!r} is a quantity (a "
                "number to predict). Leave out --threshold and --costs."
            )
        task = replace(task, target=with_threshold(task.target, threshold, costs))
    given = [] if claims is None else read_claims(claims, load)
    merged = [*{claim.name: claim for claim in claims_of(model.policy) + given}.values()]
    examples = replace(task, is_exact=True).examples(data)
    repaired = model._replace(task=task)
    repaired = _keeping(repaired, task, merged, examples) if merged else repaired
    return _with_new_predictions(repaired, examples)


def _keeping(
    model: ModelParts, task: TableTask, claims: Sequence[NamedClaim], examples: Examples
) -> ModelParts:
    """Build the steps anew on the model's base network."""
    base = Distilled(replace(task, steps=()), base_of(model.net, task.steps))
    enforcer = Enforcer(base.task, model.origin.columns, claims, precision_of(base.net))
    earlier, now = (
        [c.values for c in each if c.values.keys() & {"increasing", "decreasing", "ignores"}]
        for each in (claims_of(model.policy), claims)
    )
    # What was learnt for the same relations stays, or a new threshold would move every prediction.
    known = enforcer.relations if earlier == now else None
    if known and task.steps and task.steps[0].columns:
        enforcer.reuse(task.steps[0], model.net[1])
    built, without, kept = enforcer.enforce(base, examples.xs, known)
    added = [*dict.fromkeys(each.claim for each in enforcer.relations if each not in kept)]
    effects = measure_effects(built, added, without, [c.name for c in claims], examples, {})
    # A claim that is built in already costs nothing more, but it did cost something.
    unchanged = (values["name"] for values in earlier if values in now)
    effects |= {n: dict(model.policy.effects[n]) for n in unchanged if not effects[n]["acts_on"]}
    return model._replace(task=built.task, net=built.net, policy=policy_of(claims, effects))


def _with_new_predictions(model: ModelParts, examples: Examples) -> ModelParts:
    """Record how the model now answers, or `drift` would report the repair as a shift."""
    if model.origin.profile is None:
        return model
    assert isinstance(model.task, TableTask)
    setup = Setup(model.task, examples, examples, examples, {}, RECIPE)
    profile = Profile.from_json(model.origin.profile).with_predictions(model.task, model.net, setup)
    return model._replace(origin=replace(model.origin, profile=profile.to_json()))
