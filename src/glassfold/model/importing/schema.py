"""Gives an imported network the schema of the user's table, and baselines from its rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from glassfold.core.primitives.weighted import precision_of
from glassfold.core.term import Network
from glassfold.data.notes import note, silence
from glassfold.data.readers.tables import Table, read_table
from glassfold.data.schema import targets
from glassfold.data.schema.columns import Column, NumberColumn
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError, listed
from glassfold.formats.shares import ColumnEffect
from glassfold.model.importing import checking, columns
from glassfold.model.importing.loaded import LoadedSource
from glassfold.model.importing.table_inputs import TableInputs
from glassfold.ndarrays import Floats
from glassfold.tasks import rows
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Examples, Setup
from glassfold.tasks.table.layout import Layout
from glassfold.tasks.table.networks.mlp import RECIPE
from glassfold.tasks.table.roles import Roles, with_decision
from glassfold.tasks.table.task import TableTask

_CLEAR_LEAD = 8.0  # with two classes, a fit the wrong way round by about three standard errors


def cells_as_given(
    table: Table, schema: Sequence[Column], shares: list[ColumnEffect]
) -> list[pd.Series]:
    with silence():
        pairs = zip(schema, shares, strict=True)
        return [checking.as_given(table.column(c.name), c, share) for c, share in pairs]


def outputs_on(net: Network, table: Table, schema: Sequence[Column]) -> Floats:
    """Run the network on a table, encoded as `predict` encodes it."""
    with silence():
        return np.asarray(net.batch(Layout(tuple(schema)).encode(table, precision_of(net))), float)


def _in_label_encoders_order(target: Classes) -> Classes:
    """Sort the classes as scikit-learn's LabelEncoder does: words by code point, capitals first.

    Numbers are in order already.
    """
    values = target.typed or [pd.to_numeric(label, "coerce") for label in target.labels]
    if not any(isinstance(value, str) or pd.isna(value) for value in values):
        return target
    order = sorted(range(target.outputs), key=target.labels.__getitem__)
    typed = target.typed and tuple(target.typed[i] for i in order)
    return replace(target, labels=tuple(sorted(target.labels)), typed=typed)


def _are_places(labels: Any, target: Classes) -> bool:
    """Tell whether a source numbers its classes from 0, while the data names them otherwise."""
    is_numbered = [*map(str, labels)] == [*map(str, range(target.outputs))]
    find = targets.classes_of(target.name, [*map(str, labels)]).label_lookup()
    return is_numbered and targets.UNSEEN in map(find, target.labels)


def _in_fitting_order(target: Classes, logits: Floats, examples: Examples) -> Classes:
    """Return the classes in the order that makes a model's outputs fit the labels, if that is
    clearly not the sorted one. A model that numbers its classes does not say which is which."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    if logits.shape[1] != target.outputs or len(np.unique(examples.ys)) < target.outputs:
        return target
    ranks = pd.DataFrame(logits - logits.mean(1, keepdims=True)).rank(pct=True) - 0.5
    by_class = ranks.groupby(examples.ys)
    # In standard errors, how far each class's rows rank above the rest in each output.
    leads = by_class.mean().to_numpy() * np.sqrt(12 * by_class.size().to_numpy())[:, None]
    order = linear_sum_assignment(leads.T, maximize=True)[1]
    if leads[order, range(len(order))].sum() - leads.trace() < _CLEAR_LEAD:
        return target
    note("The model's classes fit the data only in another order than the sorted one.")
    typed = target.typed and tuple(target.typed[i] for i in order)
    return replace(target, labels=tuple(target.labels[i] for i in order), typed=typed)


def with_schema(
    shares: Sequence[ColumnEffect],
    build: Callable[[TableInputs], Network],
    roles: Roles,
    options: Options,
    labels: Any,
    finish: Callable[[Network, Target, Any], Network],
    *,
    is_our_own: bool = False,
    has_cuts: bool = False,
    numbers_classes: bool = False,
) -> tuple[LoadedSource, Network]:
    """Build a table model around an imported network, with a schema and baselines from the data.

    Return that model, and the network from `build`, before `finish` adapted it to the target.
    `shares` names the columns and their categories. `labels` are the original model's classes in
    the order of its outputs, if they are known. A network that `has_cuts` gets its numbers exactly
    as they are. If it `numbers_classes`, the data decides which number is which class.
    """
    target, fitting, choosing, tested = rows.split_table(options.data, options)
    is_guessed = (
        numbers_classes
        and isinstance(target, Classes)
        and _are_places(range(target.outputs) if labels is None else labels, target)
    )
    if isinstance(target, Classes) and labels is not None and not _are_places(labels, target):
        typed = tuple(np.asarray(labels).tolist())
        target = replace(targets.classes_of(target.name, [*map(str, typed)]), typed=typed)
    elif isinstance(target, Classes) and not is_our_own:
        target = _in_label_encoders_order(target)
    learnt = fitting.merged(choosing)
    learnt.require(names := [str(share.name) for share in shares])
    cells = [*map(learnt.column, names)]
    if clashes := [
        column.name for column in cells if column.name in {*roles.left_out(), target.name}
    ]:
        raise GlassfoldError(
            f"The imported model reads {listed(clashes)}, which you also named as --target, "
            "--ignore, --id or --protected. A column that it reads must stay an input, so take it "
            "out of that option. To compare its groups, give it to `report --protected`."
        )
    pairs, whole_table = zip(shares, cells, strict=True), read_table(options.data)
    schema, shares = zip(
        *(
            columns.column_of(s, c, whole_table.column(c.name), c.name in roles.categorical)
            for s, c in pairs
        ),
        strict=True,
    )
    if has_cuts:
        schema = tuple(replace(c, origin=0.0) if isinstance(c, NumberColumn) else c for c in schema)
    layout, task = Layout(schema), TableTask(target, schema, roles=roles, is_exact=has_cuts)
    raw = build(TableInputs(layout, shares))
    if is_guessed and isinstance(target, Classes):
        with silence():
            examples = task._examples(learnt).known_to(target)
        target = _in_fitting_order(target, np.asarray(raw.batch(examples.xs)), examples)
    task = replace(task, target=(target := with_decision(target, options)))
    train, validation, test = map(task._examples, (fitting, choosing, tested))
    train, validation = train.known_to(target), validation.known_to(target)
    whole = train.followed_by(validation)
    task, rivals = task.with_baselines(layout, train, validation, whole, options.seed)
    net = finish(raw, target, whole.xs)
    task = task.with_intervals(task.answers(net, whole), whole)
    return LoadedSource(
        net, None, task, Setup(task, train, validation, test, {}, RECIPE, dict(rivals))
    ), raw
