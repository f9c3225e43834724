"""What training records for a later reviewer: its data, options and versions. It warns of leaks."""

import hashlib
import os
import platform
from dataclasses import fields, replace
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np

from glassfold.core.term import Network
from glassfold.data.conventions import conventions
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.ndarrays import Bools
from glassfold.review.origin import Origin, fingerprint, name_of
from glassfold.review.validation.association import MOST_ROWS
from glassfold.review.validation.groups import find_proxies
from glassfold.review.validation.leakage import leakage, overlap
from glassfold.review.validation.profile import Profile, some
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Setup, Task

_PACKAGES = "glassfold", "jax", "jaxlib", "numpy", "optax", "pandas", "scikit-learn"
_OF_THE_RUN = "data", "checkpoint", "resume", "progress"
SCORED_APART = "Scores that count them flatter the model, so its verdict goes by any others."


class Provenance(NamedTuple):
    origin: Origin
    profile: Profile
    is_seen: Bools  # of each test row

    @staticmethod
    def of(
        options: Options, read: Data, setup: Setup, layout: tuple[list[str], bool]
    ) -> "Provenance":
        origin = Origin.of(options.data, setup, options.test is not None, layout)
        profile, tested = (
            Profile.of(setup, read),
            options.data if options.test is None else options.test,
        )
        is_seen = replace(origin, profile=profile.to_json()).has_seen(
            setup.task, setup.test, tested
        )
        found = [leakage(leak, setup.task.target.name) for leak in profile.leaks]
        counts = int(is_seen.sum()), len(is_seen), profile.chance_of_repeats
        for finding in found + overlap(*counts, "test rows", SCORED_APART):
            note(finding.message)
        origin = replace(origin, recipe=_recipe(options), proxies=_proxies(setup, read))
        return Provenance(origin, profile, is_seen)

    def of_network(self, task: Task, net: Network, setup: Setup) -> Origin:
        return replace(
            self.origin, profile=self.profile.with_predictions(task, net, setup).to_json()
        )


def _proxies(setup: Setup, data: Data) -> dict[str, list[tuple[str, float]]]:
    """Return the proxies of each protected column, as the training rows show them."""
    task, examples = setup.task, setup.train
    if not task.is_tabular:
        return {}
    examples = examples.at(some(len(examples.ys), MOST_ROWS))
    protected = task.protected(examples, data, ())
    inputs = task.traits(examples, data) if protected else []
    return {
        trait.name: [
            (proxy.column, round(float(proxy.strength), 3))
            for proxy in find_proxies(trait, inputs, len(protected))
        ]
        for trait in protected
    }


def versions() -> dict[str, str]:
    return {name: version(name) for name in _PACKAGES} | {"Python": platform.python_version()}


def checksum_of_weights(net: Network) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(net):
        digest.update(np.ascontiguousarray(leaf).tobytes())
    return digest.hexdigest()


def _recipe(options: Options) -> dict[str, Any]:
    """Options by their flags' names, each with its values as words. A file keeps only its name."""
    given = {
        own.name: value
        for own in fields(options)
        if (value := getattr(options, own.name)) is not None and value is not False
        if own.name not in _OF_THE_RUN
    }
    files = {name: given.pop(name) for name in ("test", "validation") if name in given}
    words = {name: _in_words(name, value) for name, value in given.items()}
    return {
        "options": words | {name: [name_of(data)] for name, data in files.items()} | _reading(),
        "checksums": {name: fingerprint(data) for name, data in files.items()},
        "versions": versions(),
        "device": jax.default_backend(),
    }


def _in_words(name: str, value: Any) -> list[str]:
    if name == "net":
        is_local = isinstance(value, str | os.PathLike) and not str(value).startswith("hf:")
        own = getattr(value, "__name__", "(a network of your own)")
        return [os.path.basename(value) if is_local else value if isinstance(value, str) else own]  # noqa: PTH119
    if isinstance(value, dict):
        return [f"{column}={by}" for column, by in value.items()]
    if name == "fine_tune":
        return []
    words = (
        [*map(str, value)] if np.iterable(value) and not isinstance(value, str) else [str(value)]
    )
    return [":".join(words)] if name == "costs" else words


def _reading() -> dict[str, list[str]]:
    own = conventions()
    said = {
        "decimal": {".": "point", ",": "comma"}.get(own.decimal or ""),
        "dates": {True: "day-first", False: "month-first", None: None}[own.day_first],
        "columns": own.columns and ",".join(own.columns),
        "sheet": own.sheet,
        "encoding": own.encoding,
    }
    header = {} if own.header is None else {"header" if own.header else "no_header": list[str]()}
    return {name: [str(word)] for name, word in said.items() if word} | header
