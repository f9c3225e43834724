"""Trains the table networks that learn on folds: the blend, ensemble, forest and additive one."""

from dataclasses import replace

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
from glassfold.tasks.table.networks.likelihoods import choose_likelihood, clip_outliers
from glassfold.tasks.table.roles import Roles
from glassfold.tasks.table.trees.blend import blend, train_forest
from glassfold.tasks.table.trees.forests import TableTrees

BAGGED = "blend", "ensemble", "forest", "additive"
MOST_EMBEDDED = 10_000  # values of a category


def bagged_name(options: Options) -> str | None:
    """Return one of `BAGGED`, or None if the options ask for another network."""
    usual = "additive" if options.pairs is not None else "mlp" if options.is_for_proof else "blend"
    net = usual if options.net is None else options.net
    if isinstance(net, str) and ".py" not in net:
        choose("table network named", net, dict.fromkeys([*BAGGED, "mlp"]))
    name = net if isinstance(net, str) and net in BAGGED else None
    if options.pairs is not None and name != "additive":
        raise GlassfoldError(
            "Only the additive network has pairs of columns that can be counted. Give --net "
            "additive, or leave out --pairs."
        )
    if options.is_for_proof and (name or options.weight is not None):
        what = f"the {name} network" if name else "weights"
        raise GlassfoldError(
            f"Training for proof (--vary or --radius) does not go with {what}. Use --net mlp with "
            "no --weight, or leave out --vary and --radius."
        )
    if not name and (options.increasing or options.decreasing):
        raise GlassfoldError(
            "Only the blend, ensemble, forest and additive networks can be made monotone. Choose "
            "one of them with --net, or leave out --increasing and --decreasing."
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


def table_trees(
    target: Target, layout: Layout, train: Examples, held: Examples, blocks: Rows | None, seed: int
) -> TableTrees:
    """Put the rows in folds: one of the `held` rows, or if there are none, those of `train`."""
    held = held.known_to(target)
    rows = train.followed_by(held) if len(held.ys) else train
    folds = members_folds(target, rows.ys, len(held.ys), blocks, seed)
    return TableTrees(target, layout, rows, folds, seed, may_learn_held=not len(held.ys))


def train_bagged(trees: TableTrees, roles: Roles, options: Options) -> TrainedEnsemble:
    """Train the network that the options name, on the rows and the folds of `trees`."""
    name, target, layout, rows = bagged_name(options), trees.target, trees.layout, trees.rows
    if not isinstance(target, Classes) and (ys := clip_outliers(target, rows.ys)) is not rows.ys:
        trees = replace(trees, rows=(rows := replace(rows, ys=ys)))
    trees = trees.directed(of_numbers := [roles.direction(layout.names[i]) for i in layout.numeric])
    with progress_bar(options.progress if jax.process_index() == 0 else False) as show:
        if name == "forest":
            return train_forest(trees, options.epochs, show)
        likelihood = choose_likelihood(target, rows.ys, trees.weights, may_bend=name != "additive")
        directions = np.append(of_numbers, np.zeros(len(layout.sizes)))
        train = train_additive if name == "additive" else train_ensemble
        bagging = Bagging(likelihood, trees.all_folds, options, show)
        trained = train(bagging, Entries.of(rows.xs), layout.sizes, directions)
        if name != "blend":
            return trained
        return blend(trained, trees, likelihood.is_positive, options.epochs, show)
