"""Trains an ensemble or an additive network on a table's rows."""

import jax
import numpy as np

from glassfold.data.schema.splits import Rows, assign_folds
from glassfold.data.schema.targets import Classes, Target
from glassfold.errors import GlassfoldError, choose
from glassfold.progress import progress_bar
from glassfold.tasks.options import Options
from glassfold.tasks.protocol import Examples
from glassfold.tasks.table.layout import Entries, Layout
from glassfold.tasks.table.networks.additive import train_additive
from glassfold.tasks.table.networks.bagging import MEMBERS, Bagging, Fold, TrainedEnsemble
from glassfold.tasks.table.networks.ensemble import train_ensemble
from glassfold.tasks.table.networks.likelihoods import choose_likelihood
from glassfold.tasks.table.roles import Roles

BAGGED = {"ensemble": train_ensemble, "additive": train_additive}
MOST_EMBEDDED = 10_000  # values of a category


def bagged_name(options: Options) -> str | None:
    """Return "ensemble" or "additive", or None if the options ask for another network."""
    net = options.net if options.net is not None else "mlp" if options.is_for_proof else "ensemble"
    if isinstance(net, str) and ".py" not in net:
        choose("table network named", net, BAGGED | {"mlp": None})
    name = net if isinstance(net, str) and net in BAGGED else None
    if options.is_for_proof and (name or options.weight is not None):
        what = f"the {name} network" if name else "weights"
        raise GlassfoldError(
            f"Training for proof (--vary or --radius) does not go with {what}. Use --net mlp with "
            "no --weight, or leave out --vary and --radius."
        )
    if not name and (options.increasing or options.decreasing):
        raise GlassfoldError(
            "Only the ensemble and additive networks can be made monotone. Choose one of them "
            "with --net, or leave out --increasing and --decreasing."
        )
    return name


def members_folds(
    target: Target, ys: np.ndarray, given: int, blocks: Rows | None, seed: int
) -> list[Fold]:
    """Return the training and held-out rows of each ensemble member, as in cross-validation.

    If `given` is not 0, every member holds out the last `given` rows, the user's validation set.
    """
    if given:
        return [Fold(*np.split(np.arange(len(ys)), [len(ys) - given]))] * MEMBERS
    fold = assign_folds(len(ys), ys if isinstance(target, Classes) else None, seed, MEMBERS, blocks)
    is_held = (fold == member % (fold.max() + 1) for member in range(MEMBERS))
    return [Fold(np.flatnonzero(~mask), np.flatnonzero(mask)) for mask in is_held]


def train_bagged(
    target: Target,
    layout: Layout,
    roles: Roles,
    rows: Examples,
    folds: list[Fold],
    options: Options,
) -> TrainedEnsemble:
    name = str(bagged_name(options))
    weights = np.ones(len(rows.ys)) if rows.weights is None else rows.weights
    likelihood = choose_likelihood(target, rows.ys, weights, may_bend=name != "additive")
    directions = np.zeros(len(layout.flat_owners))
    directions[: len(layout.numeric)] = [roles.direction(layout.names[i]) for i in layout.numeric]
    with progress_bar(options.progress if jax.process_index() == 0 else False) as show:
        bagging = Bagging(likelihood, folds, options, show)
        return BAGGED[name](bagging, Entries.of(rows.xs), layout.sizes, directions)
