"""Explaining, drawing and verifying, for whatever can read a file as the rows of a network."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from glassfold.core.batches.padding import example
from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.notes import keeping_notes, warn
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.files import PathLike
from glassfold.limits import TIMEOUT, Usual
from glassfold.review.origin import name_of
from glassfold.tasks.options import Vary
from glassfold.tasks.protocol import no_step
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import Perturbation, Variation

if TYPE_CHECKING:
    from glassfold.drawing.diagram import Diagram
    from glassfold.drawing.shapes import Shape
    from glassfold.review.guarantees.claims import Claims, Columns
    from glassfold.review.guarantees.counterfactual import Counterfactual
    from glassfold.review.guarantees.guarantee import Guarantee
    from glassfold.review.guarantees.judged import Judged
    from glassfold.review.guarantees.sufficient import SufficientReason
    from glassfold.review.proofs import Proofs
    from glassfold.review.reasons import Reasons

NOTHING_VARIES = "Say what may vary: --vary COLUMN=AMOUNT, --vary COLUMN=any or --radius AMOUNT."


class Reviewable(abc.ABC):
    net: Network

    @abc.abstractmethod
    def _subject(self, data: Data) -> Subject: ...

    def _reading(self) -> AbstractContextManager[list[str]]:
        """The block in which data is read. It gives the notes that are made."""
        return keeping_notes()

    def explain(
        self,
        data: Data,
        *,
        row: int | None = None,
        method: str = "deeplift",
        output: str | int | None = None,
        baseline: Data | None = None,
        similar_to: object = None,
        sample: int | None = None,
        check: bool = False,
        seed: int = 0,
        progress: bool | None = None,
        sufficient: bool = False,
        counterfactual: bool = False,
        within: float | None = None,
        radius: float | None = None,
        to: object = None,
        fixed: Columns = None,
        only_up: Columns = None,
        only_down: Columns = None,
        where: Columns = None,
        timeout: float | None = None,
        step: int | None = None,
        **options: Any,
    ) -> Reasons | SufficientReason | Counterfactual:
        """The score of each feature in one `row`, counted from 1; or a ranking over all the rows;
        or for one row, a sufficient reason or a counterfactual, with a proof.

        Args:
            data: A file, a folder or a DataFrame like the training data. It needs no labels.
            row: The row to explain. Without it, features are ranked by their mean absolute score.
            method: The method, by its name in `gf.explain`.
            output: A class to explain in place of the predicted one.
            baseline: Data whose rows to compare with, of which up to 100 are used. By default each
                task has its own, such as stand-ins for the training rows of a table. A model that
                reads words takes no other.
            similar_to: For a model that gives an embedding, a text or a picture. What is explained
                is then the cosine similarity of each row to it.
            sample: How many random rows to limit the ranking to. By default it is over them all.
            check: Whether to add a deletion curve and a randomisation test, as `checks`.
            seed: The seed of the sample, of the checks and of the method's own draws.
            progress: Whether a ranking shows a progress bar. By default it does in a terminal or a
                notebook.
            sufficient: Whether to find columns whose values alone fix the row's decision.
            counterfactual: Whether to find the nearest row with another outcome.
            within: For a sufficient reason: how far the quantity, or the decision's probability,
                may move.
            radius: For a picture's sufficient reason: how far the other pixels may move.
            to: For a counterfactual: the class to reach, or a range such as "100:200" or a pair.
            fixed, only_up, only_down: Columns that a counterfactual may not change, lower or raise.
            where: Conditions such as "age>=60" or "region=north,east", which narrow the domain.
            timeout: The seconds to spend on either. By default a sufficient reason gets 5, or 60
                for a picture. A counterfactual gets up to 10, and less if its bound is loose.
            step: For a forecast, how many steps ahead each row is forecast. By default it is 1, but
                a row after its series' last target is forecast from there.
            **options: The method's own options, as in `gf.explain`.

        Returns:
            The reasons, which print as a table. `scores` has a dict for each feature, with its
            `feature` and `score`, and `to_frame()` gives them as a DataFrame. `explained` names the
            output. A row's scores share out `output − baseline_output`, if the method promises a
            sum, and `residual` is what they miss.

            A sufficient reason has the names as `sufficient`, and `minimal` says whether it is
            proved that none can be dropped. A counterfactual has the row as `counterfactual`, or
            None, with its `prediction`, its `changes` and its `distance`; and `least_distance` is
            a proved bound on how near any can be.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> reasons = model.explain(data, row=1)
            >>> (kg,) = reasons.scores
            >>> kg["feature"], abs(reasons.baseline_output + kg["score"] - reasons.output) < 1e-4
            ('kg', True)
        """
        from glassfold.attribution.scoring import check_baseline, method_for
        from glassfold.review.explainer import Explainer, with_background, with_comparison

        asked = within, radius, to, fixed, only_up, only_down, where, timeout
        if sufficient or counterfactual or any(own is not None for own in asked):
            scoring = output, baseline, similar_to, sample, check or None, *options.values()
            is_plain = method == "deeplift" and all(own is None for own in scoring)
            return self._case((sufficient, counterfactual, *asked), data, row, is_plain, step, seed)
        if row is not None and sample is not None:
            raise GlassfoldError("Give a row or a sample, not both.")
        check_baseline(method, method_for(method, **options), baseline)
        with self._reading():
            subject = (model := self._at_one_step(step, data, row))._subject(data)
            if baseline is not None:
                subject = with_background(subject, model._subject(baseline), name_of(baseline))
            if similar_to is not None:
                subject = with_comparison(subject, lambda: model._subject([similar_to]), similar_to)
            explainer = Explainer(
                subject, method, options, output, seed, progress if row is None else False
            )
            if row is None:
                positions = subject.usable()
                positions = positions if sample is None else explainer.sampled(positions, sample)
                reasons = explainer.overall(positions)
            else:
                positions = np.array([subject.position_of(row)])
                reasons = explainer.one(int(positions[0]))
            return replace(reasons, checks=explainer.checked(positions)) if check else reasons

    def _case(
        self, asked: Any, data: Data, row: int | None, is_plain: bool, step: int | None, seed: int
    ) -> SufficientReason | Counterfactual:
        from glassfold.review.guarantees.cases import Case

        case = Case(*asked)
        if row is None or not is_plain:
            raise GlassfoldError(
                "A sufficient reason or a counterfactual is of one row, so name it with --row. "
                "It takes none of the options for scores."
            )
        with self._reading():
            model = self._at_one_step(step, data, row)
            return case.of(model._judged(), data, row, whole_number("seed", seed, least=0))

    def draw(
        self,
        data: Data | None = None,
        *,
        row: int | None = None,
        depth: int | None = None,
        unroll: int | None = None,
        step: int | None = None,
    ) -> Diagram:
        """The network as a diagram. With `data` and a `row`, wires are coloured by relevance.

        An additive model is drawn as its shapes, unless an argument is given.

        Args:
            data: A file, a folder or a DataFrame like the training data. It goes with `row`.
            row: The row of `data` whose prediction the colours explain, counted from 1.
            depth: How many levels of parts are opened; by default, as many as stay readable.
            unroll: How many steps of each scan to show one after another.
            step: For a forecast, how many steps ahead the row is forecast, as in `explain`.

        Returns:
            A diagram, as from `gf.draw`. It prints as a text tree, and `save(path)` writes the
            picture as SVG.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> "raises the output" in model.draw().svg
            False
            >>> "raises the output" in model.draw(data, row=1).svg  # the key to the colours
            True
        """
        from glassfold.drawing.diagram import Diagram, drawn
        from glassfold.drawing.shapes import as_svg, as_text
        from glassfold.review.explainer import Explainer

        if (data is None) != (row is None):
            raise GlassfoldError("Colouring the wires needs both the data and a row of it.")
        if step is not None and row is None:
            raise GlassfoldError("A step goes with the data and a row of it.")
        if data is None and depth is None and unroll is None and (shapes := self._shapes()):
            return Diagram(as_text(shapes), as_svg(shapes))
        if data is None or row is None:
            return drawn(self.net, None, depth, unroll)
        with self._reading():
            model = self._at_one_step(step, data, row)
            explainer = Explainer(model._subject(data))
            inside = explainer.inside(explainer.subject.position_of(row))
        return drawn(explainer.subject.outputs.net, inside, depth, unroll)

    @abc.abstractmethod
    def _perturbation(self, variation: Variation | None) -> Perturbation: ...

    def _steps(self, step: int | None, data: Data | None, row: int | None) -> list[int]:
        return no_step(step)

    def _at(self, step: int, future_only: bool = False) -> Reviewable:
        """What is explained or proved: of a forecast, one step of its horizon."""
        return self

    def _at_one_step(self, step: int | None, data: Data, row: int | None) -> Reviewable:
        first, *later = self._steps(step, data, row)
        if later:
            warn(
                f"Rows that lie more than {counted(first, 'step')} ahead are left out. See --step."
            )
        return self._at(first)

    def _at_each_step(
        self, step: int | None, data: Data | None, row: int | None, timeout: float
    ) -> Iterator[tuple[int, Reviewable, float]]:
        """With its share of the time that is left. Rows with a target go with the first step."""
        from glassfold.verification.clock import Clock

        steps, clock = self._steps(step, data, row), Clock(timeout)
        for done, own in enumerate(steps):
            share = max(clock.left, 1e-3) / (len(steps) - done) if steps[1:] else timeout
            yield own, self._at(own, done > 0), Usual(share) if steps[1:] else share

    def _judged(self) -> Judged:
        raise GlassfoldError(
            "A bare network has no columns and no domain. From Python, gf.verify takes the claims "
            "gf.increasing, gf.decreasing, gf.ignores, gf.in_range, gf.keeps_class and gf.refines."
        )

    @property
    def _swaps_words(self) -> bool:
        return False

    def _shapes(self) -> list[Shape]:
        return []

    def _truths(self, data: Data) -> dict[Any, int] | None:
        return None

    def verify(
        self,
        data: Data | None = None,
        *,
        row: int | None = None,
        vary: Vary | None = None,
        radius: float | None = None,
        within: float | str | None = None,
        timeout: float = TIMEOUT,
        seed: int = 0,
        results: PathLike | None = None,
        increasing: Columns = None,
        decreasing: Columns = None,
        ignores: Columns = None,
        range: str | tuple[float | None, float | None] | None = None,
        always: object = None,
        agrees_with: Reviewable | PathLike | None = None,
        where: Columns = None,
        output: object = None,
        step: int | None = None,
    ) -> Proofs | Guarantee:
        """Prove a claim about every input of the model's domain, or about each row; or that the
        prediction of a row holds when its inputs vary. With no arguments, prove what the model was
        trained for.

        Args:
            data: A file, a folder or a DataFrame like the training data. It may be a VNN-LIB file
                instead, which states its own region and property. With a claim, the region is each
                row with the claim's column free; without data, it is the model's whole domain.
            row: The row to verify, counted from 1. By default every row is.
            vary: Maps a column to the amount that it may move by, to a percentage of its value
                such as "2%", or to "any" for a category.
                For a text model it is a file of substitutions, or maps a word to its substitutes.
            radius: How far every other number may move. By default, `vary` and `radius` are what
                the model was trained for.
            within: For a numeric output, the claim that it moves by at most this much, or by a
                percentage such as "5%". With or without it, the result gives the output's range.
                With `ignores` or `agrees_with`, it is the amount by which the quantity or a
                probability may differ.
            timeout: The time limit in seconds, for all the rows. If you give one and claim nothing
                of one row, its range narrows until then.
            seed: The seed of the search for counterexamples.
            results: For a VNN-LIB file, where to write the competition's result file.
            increasing, decreasing: Columns, as each of which rises the quantity or the positive
                class's probability never falls, or never rises.
            ignores: Columns, each of which never changes the decision, or the quantity.
            range: "LOW:HIGH" or a pair, which always holds that quantity or probability.
            always: The class that is always the decision.
            agrees_with: Another model or its file, which makes the same decisions.
            where: Conditions such as "age>=60" or "region=north,east", which narrow the region.
            output: The class whose probability is meant, in place of the positive one.
            step: For a forecast, how many steps ahead each row is forecast, as in `explain`.

        Returns:
            A result whose `verdict` is "proved", "refuted" or "unknown", or None if nothing was
            claimed. `rows` has each row's verdict, `counts` sums them up, and `counterexample` is
            the first that was found, in the data's own terms. For a numeric output, `proved_range`
            holds every output, and `found_range` is what search reached. If time ran out,
            `proved_share` says how much of the region is proved.

            A claim about two inputs is refuted by a `counterexample_pair`. Its result has the size
            of the `breach`, and the greatest difference as `found_difference` and
            `proved_difference`. Of several claims, `guarantees` has the result of each.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=30)
            >>> proofs = model.verify(data, row=1, vary={"kg": 0.1})
            >>> proofs.region, proofs.verdict
            (['kg moves by up to 0.1'], 'proved')
            >>> model.verify(always="dog", where="kg>=12").verdict
            'proved'
        """
        from glassfold.review.competition import check_options, is_property, prove_file
        from glassfold.review.guarantees.claims import Claims
        from glassfold.review.guarantees.guarantee import together
        from glassfold.review.proof_files import save_results

        claims = Claims(increasing, decreasing, ignores, range, always, None, within, where, output)
        is_claimed = claims or agrees_with is not None or where or output is not None
        if is_claimed or data is None or (vary and self._swaps_words):
            check_options(data, [True], results)
            found = []
            with self._reading():
                for at, model, share in self._at_each_step(step, data, row, timeout):
                    own = replace(claims, agrees_with=self._other(agrees_with, at))
                    found.append(model._guarantee(own, data, row, vary, radius, share, seed))
            return together(found)
        check_options(data, [row, vary or None, radius, within, step], results)
        if not is_property(data):
            return self._verify_rows(data, row, vary, radius, within, timeout, seed, step)
        proofs = prove_file(self.net, data, timeout, seed)
        if results is not None:
            save_results(proofs, results)
        return proofs

    def _other(self, other: Reviewable | PathLike | None, step: int) -> Judged | None:
        return None if other is None else self._judged()

    def _guarantee(
        self,
        claims: Claims,
        data: Data | None,
        row: int | None,
        vary: Vary | None,
        radius: float | None,
        timeout: float,
        seed: int,
    ) -> Guarantee:
        from glassfold.review.guarantees.claims import guarantees
        from glassfold.review.guarantees.words import under_substitutions
        from glassfold.verification.clock import shown_clock

        model, seed = self._judged(), whole_number("seed", seed, least=0)
        is_plain = not claims and not claims.where and claims.output is None and radius is None
        with shown_clock(timeout) as clock:
            if self._swaps_words and vary and data is not None and is_plain:
                return under_substitutions(model, data, row, vary, claims.within, clock, seed)
            if vary or radius is not None:
                raise GlassfoldError(
                    "--vary and --radius move the rows of DATA. They go with no claim, no --where "
                    "and no --output."
                )
            return guarantees(model, claims, data, row, clock, seed)

    def _verify_rows(
        self,
        data: Data,
        row: int | None,
        vary: Vary | None,
        radius: float | None,
        within: float | str | None,
        timeout: float,
        seed: int,
        step: int | None,
        out: PathLike | None = None,
    ) -> Proofs:
        """A name `out` that could hold no counterexample is refused before the proof."""
        from glassfold.review.proof_files import ending_of, endings_for
        from glassfold.review.proving import merged, prove_rows
        from glassfold.verification.regions import batch_of

        found, variation = [], Variation.of(vary, radius)
        with self._reading():
            for _, model, share in self._at_each_step(step, data, row, timeout):
                net, near, subject = model.net, model._perturbation(variation), model._subject(data)
                rows = subject.usable() if row is None else np.array([subject.position_of(row)])
                truths = self._truths(data) if row is None and subject.outputs.labels else None
                if out is not None:
                    x = example(batch_of(net.dom, subject.inputs(rows[:1])[0]), 0)
                    ending_of(out, endings_for(near.readable(x, x, subject.picture(rows[0]))))
                found.append(prove_rows(net, subject, rows, near, within, share, seed, truths))
        return merged(found)
