"""Records a model's data, options and versions during training, and warns of leaks."""

import hashlib
import os
import platform
from dataclasses import fields, replace
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np

from glassfold.core.primitives.forest import forests_in
from glassfold.core.term import Network
from glassfold.data.conventions import conventions
from glassfold.data.kinds import Data
from glassfold.data.notes import note, warn
from glassfold.data.schema.targets import Classes
from glassfold.errors import counted
from glassfold.formats.splits import arrays_of
from glassfold.ndarrays import Bools
from glassfold.review.origin import (
    FEWEST_TO_DIGEST,
    Origin,
    RowSet,
    fingerprint,
    name_of,
    row_checksums,
)
from glassfold.review.seen import read_again, seen_beyond_chance
from glassfold.review.sketch import Checksums, Sketch
from glassfold.review.validation.association import MOST_ROWS
from glassfold.review.validation.groups import find_proxies
from glassfold.review.validation.leakage import leakage_finding, overlap_findings
from glassfold.review.validation.profile import Profile
from glassfold.tasks.capabilities import Tabular, protected_features_of
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Setup, Task
from glassfold.tasks.subject import sample_positions

_PACKAGES = "glassfold", "jax", "jaxlib", "numpy", "optax", "pandas", "scikit-learn"
_OF_THE_RUN = "data", "checkpoint", "resume", "progress"
SCORED_APART = "Scores that count them flatter the model, so its verdict goes by any others."


class Provenance(NamedTuple):
    origin: Origin
    profile: Profile
    is_seen: Bools  # of each test row
    series: Data | None  # the data, if the task is a forecast

    @staticmethod
    def of(
        options: Options, read: Data, setup: Setup, layout: tuple[list[str], bool]
    ) -> "Provenance":
        task, profile = setup.task, Profile.of(setup, read)
        parts = {"training": setup.train, "validation": setup.validation, "test": setup.test}
        train, validation, test = (row_checksums(task, part) for part in parts.values())
        learnt = np.append(train, validation)
        is_seen = seen_beyond_chance(np.isin(test, learnt), profile.chance_of_repeats or 0)
        # A picture's key is the name of its file, which may be a person's.
        has_numbers = options.test is None and setup.test.keys.dtype.kind in "iu"
        origin = Origin(
            name_of(options.data),
            fingerprint(options.data),
            {name: len(part.ys) for name, part in parts.items()},
            setup.test.keys.tolist() if has_numbers else [],
            *layout,
            recipe=_recipe(options, {"validation": len(validation), "test": len(test)}),
            proxies=_proxies(setup, read),
            row_sets=_row_sets(options, setup, (train, validation, test), is_seen),
            sketch=Sketch.of(learnt),
        )
        for leak in profile.leaks:
            note(leakage_finding(leak, setup.task.target.name).message)
        counts = int(is_seen.sum()), len(is_seen), profile.chance_of_repeats
        for finding in overlap_findings(*counts, "test rows", SCORED_APART):
            note(finding.message, "overlap")
        _warn_of_rare_classes(profile, task.target)
        return Provenance(origin, profile, is_seen, read if task.steps_ahead else None)

    def of_network(self, task: Task, net: Network, setup: Setup) -> Origin:
        profile = self.profile.with_predictions(task, net, setup)
        origin = replace(self.origin, profile=profile.to_json())
        if self.series is None:
            return origin
        # Which steps of a series can be scored depends on the window that training chose.
        scored = row_checksums(task, read_again(task, self.series))
        learnt = [row_checksums(setup.task, part) for part in (setup.train, setup.validation)]
        whole = RowSet.of(scored, np.isin(scored, np.concatenate(learnt)))
        return replace(origin, row_sets=(whole, *origin.row_sets[1:]))


def _row_sets(
    options: Options, setup: Setup, parts: tuple[Checksums, Checksums, Checksums], is_seen: Bools
) -> tuple[RowSet, ...]:
    """Return one hash for each file given to training, by which its rows are recognised later.

    The test rows together get one more hash, and so do the remaining rows, since a folder of
    pictures may keep the two in separate subfolders.
    """
    checksums, sizes = np.concatenate(parts), [*map(len, parts)]
    keys = np.concatenate([part.keys for part in (setup.train, setup.validation, setup.test)])
    part = np.repeat(["train", "validation", "test"], sizes)
    is_learnt = np.append(np.ones(sizes[0] + sizes[1], bool), is_seen)
    apart = [name for name in ("validation", "test") if getattr(options, name) is not None]
    in_data = ~np.isin(part, apart)
    # In the order of the file, so that of two equal rows the right one is set aside.
    order = np.flatnonzero(in_data)[np.argsort(keys[in_data], kind="stable")]
    sets = [(checksums[order], part[order] != "test")]
    others = in_data & (part != "test"), part == "test", ~in_data & (part == "validation")
    sets += [(checksums[rows], is_learnt[rows]) for rows in others]
    return tuple(RowSet.of(*pair) for pair in sets if len(pair[0]) >= FEWEST_TO_DIGEST)


def _warn_of_rare_classes(profile: Profile, target: object) -> None:
    if not isinstance(target, Classes) or profile.target is None:
        return
    if rare := len(set(target.labels) - profile.target.common_categories):
        warn(
            f"{target.name!r} has {counted(rare, 'class')} with under three training rows. The "
            "model's file names every class, so it reveals those rare labels to anyone you share "
            "it with."
        )


def _proxies(setup: Setup, data: Data) -> dict[str, list[tuple[str, float]]]:
    """Return each protected column's proxies: the inputs that predict it in the training rows."""
    task, examples = setup.task, setup.train
    if not isinstance(task, Tabular):
        return {}
    examples = examples.at(sample_positions(len(examples.ys), MOST_ROWS))
    protected = protected_features_of(task, examples, data)
    inputs = task.features(examples, data) if protected else []
    return {
        feature.name: [
            (proxy.column, round(float(proxy.strength), 3))
            for proxy in find_proxies(feature, inputs, len(protected))
        ]
        for feature in protected
    }


def versions() -> dict[str, str]:
    return {name: version(name) for name in _PACKAGES} | {"Python": platform.python_version()}


def checksum_of_weights(net: Network) -> str:
    digest = hashlib.sha256()
    splits = [[*arrays_of(forest.trees).values(), forest.values] for forest in forests_in(net)]
    for leaf in jax.tree.leaves([net, splits]):
        digest.update(np.ascontiguousarray(leaf).tobytes())
    return digest.hexdigest()


def _recipe(options: Options, rows: dict[str, int]) -> dict[str, Any]:
    """Return what is needed to repeat the training: its options as flags, and package versions.

    An option that is a file keeps only the file's name.
    """
    given = {
        option.name: value
        for option in fields(options)
        if (value := getattr(options, option.name)) is not None and value is not False
        if option.name not in _OF_THE_RUN
    }
    files = {name: given.pop(name) for name in ("test", "validation") if name in given}
    if "claims" in given:  # the model keeps them whole
        given["claims"] = name_of(given["claims"])
    words = {name: _flag_words(name, value) for name, value in given.items()}
    return {
        "options": words
        | {name: [name_of(data)] for name, data in files.items()}
        | _reading_flags(),
        "checksums": {
            name: fingerprint(data)
            for name, data in files.items()
            if rows[name] >= FEWEST_TO_DIGEST
        },
        "versions": versions(),
        "device": jax.default_backend(),
    }


def _flag_words(name: str, value: Any) -> list[str]:
    if name == "net":
        is_local = isinstance(value, str | os.PathLike) and not str(value).startswith("hf:")
        label = getattr(value, "__name__", "(a network of your own)")
        return [os.path.basename(value) if is_local else value if isinstance(value, str) else label]  # noqa: PTH119
    if isinstance(value, dict):
        return [f"{column}={by}" for column, by in value.items()]
    if name == "fine_tune":
        return []
    words = (
        [*map(str, value)] if np.iterable(value) and not isinstance(value, str) else [str(value)]
    )
    return [":".join(words)] if name == "costs" else words


def _reading_flags() -> dict[str, list[str]]:
    options = conventions()
    flags = {
        "decimal": {".": "point", ",": "comma"}.get(options.decimal or ""),
        "dates": {True: "day-first", False: "month-first", None: None}[options.day_first],
        "columns": options.columns and ",".join(options.columns),
        "sheet": options.sheet,
        "encoding": options.encoding,
    }
    header = (
        {} if options.header is None else {"header" if options.header else "no_header": list[str]()}
    )
    return {name: [str(word)] for name, word in flags.items() if word} | header
