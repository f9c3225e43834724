"""Presents a file's rows as forecasts to explain or verify, each at one step of the horizon."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import glassfold.limits as limits
from glassfold.attribution.problem import BATCH_SIZE, NO_FEATURE
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.drawing.pictures import Window
from glassfold.errors import GlassfoldError, counted
from glassfold.ndarrays import Bools, Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.forecast.layout import NUMBER, SeriesColumn
from glassfold.tasks.forecast.origins import Origins
from glassfold.tasks.forecast.outliers import check_no_repair_near
from glassfold.tasks.forecast.windowed import Windowed
from glassfold.tasks.spaces.space import name_among
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import ANY, Perturbation, Variation, amount_and_share, described
from glassfold.verification.inputs import Neighbourhood

_ROWS_AT_ONCE = 8 * BATCH_SIZE
_ENTRIES_PROVED = 6000


class ForecastRows(NamedTuple):
    """The forecast origin for each row of a file, such that the row is `task.step` steps ahead."""

    origins: Origins
    keys: Ints
    is_usable: Bools
    is_given: Bools  # whether its known columns have values

    @staticmethod
    def of(task: Windowed, data: Data) -> "ForecastRows":
        rows = task.placed(data)
        origins = replace(rows, positions=rows.positions - task.step + 1)
        late = origins.positions - rows.stack.ends[rows.owners]
        is_usable, is_given = origins.lengths >= task.needed, np.ones(len(rows), bool)
        # A row after the last target is forecast from there, as `predict` does. But with one step
        # of one series, the last reading is carried forward to it.
        is_future = late + task.step > 0
        is_usable &= ~is_future | (late == 0) | (task.horizon == 1 and not task.naming)
        is_usable &= is_future | (not task.is_future_only)
        future = np.flatnonzero(is_usable & is_future)
        for column in task.known:
            is_given[future] &= ~np.isnan(origins[future].ahead(task.step, column)).any(1)
        return ForecastRows(origins, rows.keys, is_usable & is_given, is_given)

    def why_not(self, task: Windowed, row: int) -> str | None:
        """Return why a row cannot be forecast, or None if it can."""
        if self.is_usable[row]:
            return None
        origin = self.origins[[row]]
        if not self.is_given[row]:
            return "a known column is blank in it, or in a future row before it"
        if (length := int(origin.lengths[0])) < task.needed:
            have = counted(max(0, length + task.step - 1), "step")
            return f"it has {have} before it, and needs {task.needed + task.step - 1}"
        lead = int(origin.positions[0] - origin.stack.ends[origin.owners[0]]) + task.step
        return (
            f"it lies {counted(lead, 'step')} after the last {task.target.name!r}, but the step "
            f"that is asked about is {task.step}"
        )


def check_size(origins: Origins) -> Origins:
    if len(origins) * origins.layout.dom.size > limits.WINDOW_ENTRIES:
        raise GlassfoldError(
            f"The data has {counted(len(origins), 'row')} to forecast, and their input windows "
            "are too many to prove at once. Choose one row with --row, or give only the rows "
            "that follow the training file."
        )
    return origins


def describe_step(task: Windowed) -> str:
    return f"{counted(task.step, 'step')} ahead" * (task.step > 1)


def entries_read(task: Windowed) -> Bools:
    """Tell which entries of the input vector the task's step of the horizon depends on."""
    steps, last = task.layout.entries.steps, task.window + task.step - 1
    if task.is_direct:
        return (steps < task.window) | (steps == last)
    return (steps <= last) & ~np.isin(np.arange(len(steps)), task.layout.given[0])


def _features(task: Windowed) -> tuple[Ints, Ints]:
    """Group the entries of the input vector into the features that an explanation scores.

    Return each feature's (step, column), and each entry's feature. A constant column's step is −1,
    and an entry that the forecast does not read belongs to no feature.
    """
    layout, is_read = task.layout, entries_read(task)
    columns = np.minimum(layout.entries.columns, len(task.readings))
    # A recurrent network's row holds the calendar of the step after it.
    steps = layout.entries.steps - ((columns == len(task.readings)) & (not task.is_direct))
    steps[layout.constants] = -1
    groups = np.full(len(steps), NO_FEATURE)
    cells, groups[is_read] = np.unique(
        np.column_stack([steps, columns])[is_read], axis=0, return_inverse=True
    )
    return cells, groups


def forecast_subject(task: Windowed, net: Network, data: Data) -> Subject:
    """Prepare a file's rows to be explained or verified, each as a forecast from earlier rows.

    A row's own target may therefore be blank.
    """
    requested, layout, (cells, groups) = ForecastRows.of(task, data), task.layout, _features(task)
    origins, count = requested.origins, len(task.readings)
    columns = [reading.name for reading in task.readings] + ["calendar"] * bool(task.cycles)

    def originals(chosen: Ints) -> Ints:
        """Return, for each entry of the chosen rows' input vectors, the entry that it copies.

        Only the padding of a short series is copied, so any other entry gives its own index.
        """
        subset, entries = origins[chosen], np.arange(layout.dom.size)
        moved = (subset.sources() - subset.lengths[:, None] + task.window)[:, layout.entries.steps]
        widths = np.where(entries < layout.past.size, layout.past.shape[1], layout.given.shape[1])
        is_reading = layout.entries.columns < count  # the calendar is that of the dates themselves
        return entries[None] + (moved - layout.entries.steps[None]) * (widths * is_reading)[None]

    def inputs(chosen: Ints) -> tuple[Floats, Ints]:
        """Return the chosen rows' input vectors, and the feature credited with each entry.

        A value that is copied as padding counts for the date that it was copied from.
        """
        subset = check_size(origins[chosen])
        if subset.lengths.min() >= task.window:
            return subset.inputs(), groups
        return subset.inputs(), np.where(groups[None] < 0, NO_FEATURE, groups[originals(chosen)])

    def picture(row: int) -> Window:
        subset = origins[[row]]
        (values,), first = subset.values(), task.window - subset.lengths[0]
        kept = np.flatnonzero((cells[:, 0] >= first) | (cells[:, 0] < 0) | (cells[:, 1] == count))
        dates = subset.dates(-task.window, task.horizon)

        def shown(step: int, column: int) -> str | None:
            if column == count:
                return None
            value = task.readings[column].written(
                values[task.window - 1 if step < 0 else step, column]
            )
            return f"{value:.6g}" if isinstance(value, float) else value or "(blank)"

        texts = [shown(*cell) for cell in cells[kept].tolist()]
        return Window(columns, [*map(str, dates)], cells[kept], texts, kept, source=subset)

    medians = np.array([[[reading.median for reading in task.readings]]])
    no_season = np.zeros((1, layout.span, 2 * len(task.cycles)))

    def flat(levels: Floats) -> Floats:
        calendar = np.repeat(no_season, len(levels), 0)
        return layout.encode(np.repeat(levels, layout.span, 1), calendar)

    def own_baselines(chosen: Ints) -> Floats:
        levels = np.median(origins[chosen].values()[:, : task.window], 1, keepdims=True)
        has_median = [r.role != "constant" and r.category is None for r in task.readings]
        return flat(np.where([[has_median]], levels, medians))

    def ids(row: int) -> dict[str, Any]:
        return dict(zip(task.naming, origins.stack.names[origins.owners[row]], strict=True))

    last = task.window + task.step - 1
    ago = [f"{counted(last - i, 'step')} before" for i in range(last)] + ["the step itself"]
    explained, ahead = outputs.explained(task.target, net), describe_step(task)
    meaning = f"the predicted {task.target.name}" + f" {ahead}" * bool(ahead)
    median = "its median in that window" if task.naming else "its training median"
    return Subject(
        replace(explained, meanings=[meaning]),
        requested.keys,
        inputs,
        picture,
        f"a window with every reading at {median}, and no season",
        flat(medians),
        Window(columns, ago, cells, joint=", "),
        unusable=lambda row: requested.why_not(task, row),
        ids=ids,
        at_once=max(1, min(_ROWS_AT_ONCE, limits.WINDOW_ENTRIES // 16 // layout.dom.size)),
        most_proved=max(3, _ENTRIES_PROVED // layout.dom.size) if task.is_direct else None,
        originals=originals if task.needed < task.window else None,
        own_baselines=(lambda rows: [own_baselines(rows)]) if task.naming else None,
    )


def column_names(task: Windowed) -> tuple[list[str], Ints]:
    """Return the column names that a claim can use, and a steps × columns array of their indices.

    A column known in advance has two names: its own for its future, and "name (past)" for its past.
    """
    names = [reading.name for reading in task.readings]
    which = np.tile(np.arange(len(names)), (task.layout.span, 1))
    which[: task.window, task.known] = len(names) + np.arange(len(task.known))[None]
    return names + [f"{names[i]} (past)" for i in task.known], which


def fixed_columns(task: Windowed) -> dict[str, str]:
    """Return the time and series columns, each with the message that says why it cannot vary."""
    picks = dict.fromkeys(task.naming, "names the series, and so picks the history that is read")
    picks[task.clock.name] = "is the time, and so picks the window and its calendar"
    return {
        name: f"{name!r} {why}. A proof cannot let it vary: make a claim about the other columns."
        for name, why in picks.items()
    }


def _amounts(
    task: Windowed, readings: dict[str, SeriesColumn], variation: Variation
) -> dict[str, Any]:
    """Return how far a robustness check may move each column, by its name in `readings`."""
    fixed = fixed_columns(task)
    for given, _ in variation.vary:
        if name := name_among(given, fixed):
            raise GlassfoldError(fixed[name])
    numbers = [name for name, r in readings.items() if r.category is None and not r.is_flag]
    amounts: dict[str, Any] = dict.fromkeys(
        numbers if variation.radius is not None else (), variation.radius
    )
    amounts |= variation.by_column(list(readings))
    for name, by in amounts.items():
        if readings[name].category is not None:
            raise GlassfoldError(
                f"{name!r} is a category, which --vary cannot change in a forecast. To check that "
                "no value of it changes the forecast, use --ignores."
            )
        if by == ANY and not readings[name].is_flag:
            raise GlassfoldError(
                f"{name!r} is a number, so vary it as {name}=AMOUNT. To let it take any value in "
                "its range, use --ignores."
            )
    return amounts


def _describe_amounts(
    task: Windowed, readings: dict[str, SeriesColumn], amounts: dict[str, Any]
) -> list[str]:
    def where(name: str) -> str:
        if readings[name].role == "constant":
            return ""
        if readings[name].role == "past" or name != readings[name].name:
            return " at each step"
        stays = f"{name} (past)" not in amounts
        return " at each step ahead" + ", and its past values stay as they are" * stays

    lines = [line + where(name) for name, line in zip(amounts, described(amounts), strict=True)]
    return lines + [f"the forecast is made {describe_step(task)}"] * (task.step > 1)


def perturbation(task: Windowed, variation: Variation) -> Perturbation:
    layout, (names, which) = task.layout, column_names(task)
    readings = dict(
        zip(names, [*task.readings, *(task.readings[i] for i in task.known)], strict=True)
    )
    amounts, (steps, columns, levels) = _amounts(task, readings, variation), layout.entries
    is_number = (levels == NUMBER) & (columns < len(task.readings)) & entries_read(task)
    named = which[steps, columns * is_number]
    is_any = np.array([amounts.get(name) == ANY for name in names])[named] & is_number
    sizes = (amounts.get(name, 0) for name in names)
    each = np.array([amount_and_share(1.0 if by == ANY else by) for by in sizes])
    radius, share = each[named].T * is_number[None]

    def readable(x: Floats, _: Floats, picture: Any) -> list[dict[str, Any]]:
        origin: Origins = picture.source
        values = layout.decode(np.asarray(x), origin.values()[0])
        return task.written(origin, values, first=task.window - origin.lengths[0])

    def outside(rows: list[dict[str, Any]]) -> list[str]:
        def leaves(name: str) -> bool:
            values = np.array([row[name] for row in rows if row[name] is not None], float)
            return bool(extents[name].excludes(values).any())

        extents = dict(zip(names, task.extents, strict=False))
        return [*filter(leaves, dict.fromkeys(readings[name].name for name in amounts))]

    def further(xs: Floats) -> Floats:
        return share[None] * np.abs(xs + layout.origins[None])

    def check(picture: Any, radii: Floats) -> None:
        for column in task.repaired_columns:
            check_no_repair_near(picture.source, column, np.ravel(radii))

    return Perturbation(
        Neighbourhood(radius, np.where(is_any, 0, -np.inf), np.where(is_any, 1, np.inf)),
        _describe_amounts(task, readings, amounts),
        readable,
        is_whole=is_any,
        further=further if share.any() else None,
        outside=outside,
        check=check if task.repaired_columns else None,
    )
