"""Trains the members of an ensemble, each without one fold of the rows.

Every row is thus held out by one member. These out-of-fold predictions choose the number of epochs,
calibrate the probabilities, and size the intervals.
"""

import itertools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, final

import jax
import numpy as np

from glassfold.core.precision import SINGLE, computing_in
from glassfold.core.term import Network
from glassfold.core.values import Value
from glassfold.ndarrays import Floats, Ints
from glassfold.progress import Show
from glassfold.tasks.options import Options
from glassfold.tasks.subject import take_rows
from glassfold.tasks.table.networks.likelihoods import Likelihood, Truth
from glassfold.tasks.table.networks.optimiser import OPTIMISER, Hyperparameters
from glassfold.training import steps
from glassfold.training.devices import Devices, digest
from glassfold.training.feeding import InMemory
from glassfold.training.trainer import EpochPlan, Trainer

MEMBERS = 6
_MOST_EPOCHS, _ENOUGH_EPOCHS = 250, 8
_FEWEST_STEPS, _ENOUGH_STEPS = 24, 600
_SHORT_RUN = 1500  # steps
_ENOUGH_TO_CHOOSE = 2000  # rows that the pilot runs are scored on
_OVERHEAD = 12_000_000  # of a step, as the multiplications that would take as long
_LEAST_GAIN = 0.001
_ENOUGH_ROWS, _MANY_ROWS, _LONG_RUN = 10_000, 50_000, 1000  # of a member: its rows, and its steps
_WORTH_DOUBLING = 0.005  # the least share of the loss that doubling a long run must save
_MOST_SCORED = 20_000  # rows of a fold


class Fold(NamedTuple):
    """The indices of the rows that one ensemble member trains on, and of those it holds out."""

    learnt: Ints
    held: Ints


class Member(NamedTuple):
    """One trained member of the ensemble."""

    net: Network
    zs: Floats  # its raw outputs, with their offsets, on the rows that it held out
    at: Callable[[Ints], Floats]  # gives the same for any rows
    history: list[dict[str, float]]


class MemberSpec(NamedTuple):
    """How to train each ensemble member: its initial network, hyperparameters and inputs."""

    start: Callable[[np.random.Generator], Network]
    hyperparameters: Hyperparameters
    xs: Value
    # for each member: from rows to what is added to its outputs
    offsets: list[Callable[[Ints], Floats]]
    work: float  # the multiplications that the longest run may take, unless the rows are many
    is_convex: bool = False  # if so, the search for a length stops once the gain is small
    keeps_history: bool = True  # whether to record validation loss, which compiles one more program
    is_penalised: bool = False  # if so, a long run is doubled only after a gain


@final
@dataclass(frozen=True)
class Bagging:
    """Trains an ensemble's members on their folds, and scores them on their held-out rows."""

    likelihood: Likelihood
    folds: list[Fold]  # one for each member
    options: Options
    show: Show
    _numbers: Iterator[int] = field(default_factory=itertools.count)
    _is_cancelled: threading.Event = field(default_factory=threading.Event)

    @property
    def rows(self) -> int:
        return max(len(fold.learnt) for fold in self.folds)

    @property
    def batch_size(self) -> int:
        usual = 2 ** round(math.log2(1.5 * math.sqrt(self.rows)))
        return min(self.rows, int(np.clip(usual, 64, 512 if self.rows > 100_000 else 256)))

    @property
    def batches(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    @property
    def detail(self) -> float:
        """A factor, larger for more rows, on the learning rate of numeric columns' embeddings.

        More rows can tell finer detail from noise.
        """
        return float(np.clip((self.rows / 2500) ** 0.45, 0.8, 3))

    @property
    def priors(self) -> list[Callable[[Ints], Floats]]:
        return [lambda rows: np.tile(self.likelihood.prior, (len(rows), 1))] * MEMBERS

    def held_out(self, members: list[Member]) -> tuple[Floats, Ints]:
        """Return the out-of-fold outputs, averaged over members, and the indices of their rows."""
        held = np.concatenate([fold.held for fold in self.folds[: len(members)]])
        rows, which, counts = np.unique(held, return_inverse=True, return_counts=True)
        sums = np.zeros((len(rows), self.likelihood.units))
        np.add.at(sums, which, np.concatenate([member.zs for member in members]))
        return sums / counts[:, None], rows

    def loss(self, members: list[Member]) -> float:
        return self.likelihood.loss(*self.held_out(members))

    def ambiguity(self, members: list[Member], last: Network, rows: Ints) -> Floats:
        """Estimate how much lower each row's squared error is for the whole ensemble.

        The comparison is with only the members that held the row out. This is the ambiguity of
        Krogh and Vedelsby (1995), measured by the variance among the other members. Those members
        were trained on the row and so agree more, which makes the estimate low.
        """
        zs = np.concatenate([member.at(rows) for member in members], dtype=np.float32)
        outputs = np.asarray(last.batch(zs, batch_size=4096), float).reshape(len(members), -1)
        saw = np.array([np.isin(rows, fold.learnt) for fold in self.folds])
        variance = np.ma.masked_array(outputs, ~saw).var(0, ddof=1).filled(0)
        return variance * (1 / np.sum(~saw, axis=0) - 1 / MEMBERS)

    def train(self, learner: MemberSpec) -> list[Member]:
        """Choose the number of epochs by trial runs of a few members, then train all the members.

        Each trial starts afresh with twice the epochs, until the held-out loss stops improving. A
        run whose learning rate has decayed to zero ends better than a longer one stopped early.
        """
        # Once it is in JAX's own memory, no member on the processor needs a copy.
        learner = learner._replace(xs=jax.device_get(jax.device_put(learner.xs)))
        pilots = 2 * math.ceil(_ENOUGH_TO_CHOOSE / (2 * len(self.folds[0].held)))
        pilots, ladder = min(pilots, 4), self._candidate_epochs(learner)
        best, least, members = ladder[0], math.inf, []
        for epochs in ladder:
            tried, before = self._train_members(learner, epochs, range(pilots)), best
            gain = 1 - (loss := self.loss(tried)) / max(least, 1e-30)
            if gain > 0:
                best, least, members = epochs, loss, tried
            if learner.is_convex:
                is_done = gain < _LEAST_GAIN
            elif self._is_long(epochs, _MANY_ROWS):
                is_done = gain < _WORTH_DOUBLING * math.log2(epochs / before)
            elif learner.is_penalised and self._is_long(epochs, _ENOUGH_ROWS):
                is_done = gain < _LEAST_GAIN  # the penalty delays overfitting, and flattens it
            else:
                is_done = gain < -0.05 or epochs > 3 * best
            if is_done:
                break
        return members + self._train_members(learner, best, range(len(members), MEMBERS))

    def _is_long(self, epochs: int, rows: int) -> bool:
        """Tell whether a run is so long, on over `rows` rows, that the next is tried only after a
        clear gain.

        With many rows the held-out loss is smooth in the length, so a small gain is not bad luck.
        """
        is_long = self.rows > rows and epochs * self.batches >= _LONG_RUN
        return is_long and self.options.epochs is None

    def _candidate_epochs(self, learner: MemberSpec) -> list[int]:
        batches = self.batches
        cost = (
            sum(rates.size for rates in learner.hyperparameters.rates) * self.batch_size + _OVERHEAD
        )
        affordable = max(learner.work / cost / batches, _ENOUGH_EPOCHS)
        longest = self.options.epochs or min(affordable, max(_MOST_EPOCHS, _ENOUGH_STEPS / batches))
        candidates = {math.ceil(longest / 2**halvings) for halvings in range(30)}
        return sorted(n for n in candidates if n * batches >= _FEWEST_STEPS or n == max(candidates))

    def _train_members(self, learner: MemberSpec, epochs: int, which: range) -> list[Member]:
        """Train members in parallel, since one small network cannot keep two cores busy."""
        numbers = [next(self._numbers) for _ in which]
        workers = min(MEMBERS, max(os.cpu_count() or 1, jax.device_count()))
        workers = workers if jax.process_count() == 1 else 1  # processes must keep in step
        with ThreadPoolExecutor(workers) as pool:
            try:
                return list(
                    pool.map(lambda *at: self._train_member(learner, epochs, *at), which, numbers)
                )
            except BaseException:
                self._is_cancelled.set()
                raise

    def _train_member(self, learner: MemberSpec, epochs: int, member: int, number: int) -> Member:
        fold, options, size = self.folds[member], self.options, self.batch_size
        random = np.random.default_rng([options.seed, member])
        batches, devices = self.batches, Devices.for_member(member)
        objective, is_short = self.likelihood.objective, epochs * batches <= _SHORT_RUN
        method = steps.StepSettings(objective, OPTIMISER, None, SINGLE, devices, is_short=is_short)

        def held(
            xs: Value, rows: Ints, weights: Floats, batch_size: int, chosen: Ints | None
        ) -> InMemory:
            scaled = weights / (weights if chosen is None else weights[chosen]).mean()
            truth = Truth(self.likelihood.ys[rows], scaled, learner.offsets[member](rows))
            examples = xs, tuple(truth)
            return InMemory("training", net, method, examples, batch_size, epochs, chosen=chosen)

        def show(done: int, total: int | None, caption: str) -> None:
            if self._is_cancelled.is_set():
                raise CancelledError
            if member % 2 == 0:
                self.show(done, total, f"member {member + 1} of {MEMBERS}, {caption}")

        with computing_in(SINGLE), method.devices.catching_lost_processes():
            net = learner.start(random)
            scored = fold.held[:_MOST_SCORED]
            weights, validation = self.likelihood.weights, None
            if learner.keeps_history and not member:
                validation = held(take_rows(learner.xs, scored), scored, weights[scored], 256, None)
            state = steps.start(method, net, {}, random.integers(2**32, size=2, dtype="u4"), None)
            # A copy, since a step takes over its buffers.
            hyperparameters = jax.tree.map(np.array, learner.hyperparameters)
            optimiser_state = state.optimizer_state._replace(
                steps=np.float32(epochs * batches), hyperparameters=hyperparameters
            )
            state = state._replace(optimizer_state=optimiser_state)
            plan = EpochPlan(epochs, int(random.integers(2**32)), True, None, 0)
            # The members share one copy of all the rows. A row of no weight fills the last batch.
            rows = np.arange(len(weights))
            filler = np.full(batches * size - len(fold.learnt), fold.held[0])
            masked = weights * np.isin(rows, fold.learnt)
            training = held(learner.xs, rows, masked, size, np.append(fold.learnt, filler))
            trainer = Trainer(method, plan, state, training, validation)
            trainer.open_checkpoint(
                lambda: digest((trainer.state, training.fingerprint(), repr(plan))),
                None
                if options.checkpoint is None
                else Path(options.checkpoint) / f"{number}.progress",
                options.resume,
            )
            net = jax.device_put(trainer.run(show)[0])

        def at(rows: Ints) -> Floats:
            outputs = np.asarray(net.batch(take_rows(learner.xs, rows)), float)
            return outputs + learner.offsets[member](rows)

        return Member(net, at(fold.held), at, trainer.progress.history)


class TrainedEnsemble(NamedTuple):
    """A trained ensemble as one network (embeddings first), with its out-of-fold outputs."""

    net: Network
    average: Floats | None  # of the embeddings, if it has them, over the training rows
    held_out: tuple[Floats, Ints]  # the members' outputs on held-out rows, and those rows
    history: list[dict[str, float]]
    knots: list[Floats]
    pairs: tuple[tuple[int, int], ...] | None = None  # of entries, if it is additive
    ambiguity: Callable[[Ints], Floats] | None = None  # `Bagging.ambiguity`, by held-out position


def fit_last_layer(bagging: Bagging, members: list[Member]) -> tuple[Network, tuple[Floats, Ints]]:
    """Fit the layer that calibrates or rescales the ensemble's output, on out-of-fold outputs.

    Return the layer, and a pair of its outputs on the held-out rows and those rows' indices.
    """
    zs, rows = bagging.held_out(members)
    last = bagging.likelihood.last_layer(zs, rows)
    return last, (np.asarray(last.batch(zs.astype(np.float32), batch_size=4096), float), rows)
