"""`Model`: a network together with its schema, its preprocessing and its baselines.

It is a facade over its task and over `review`. A method imports the module that does its work only
when it is called. Those modules bring in the verifier, the explainers, SciPy or Matplotlib, and a
first `predict` should wait for none of them.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from glassfold.core.outline import outline
from glassfold.core.term import Network
from glassfold.data.conventions import assuming
from glassfold.data.kinds import Data
from glassfold.data.notes import Note, adding_up, holding_notes, keeping_notes, warn
from glassfold.data.writing import as_csv
from glassfold.errors import GlassfoldError, listed, require_extra
from glassfold.files import PathLike, check_writable, read_unzipped, write_atomically
from glassfold.formats import model_file
from glassfold.formats.container import MAIN
from glassfold.formats.endings import CSV, HTML, check_circuit_ending, check_ending
from glassfold.formats.model_file import Contents
from glassfold.limits import TIMEOUT
from glassfold.model.old_notes import tell_of_repair, upgrade_note
from glassfold.model.pickling import pickle_as_model
from glassfold.review.evaluating import evaluate_model
from glassfold.review.evaluation import Evaluation
from glassfold.review.origin import Origin, fingerprint, name_of
from glassfold.review.parts import ModelParts
from glassfold.review.policy.files import claim_files
from glassfold.review.redaction import redact_notes
from glassfold.tasks.capabilities import (
    Annotations,
    ContinuesTexts,
    Forecasts,
    GivesReasons,
    HasShapes,
    RanksTranslations,
    ReadsBaselines,
    Tabular,
    refuse_language_model,
)
from glassfold.tasks.options import Names, Vary, names_in
from glassfold.tasks.policy import NO_POLICY, Policy, Reference
from glassfold.tasks.predictions import Predictions, concatenate_predictions
from glassfold.tasks.protocol import Task
from glassfold.tasks.records import from_json, to_json
from glassfold.tasks.table import old_trees
from glassfold.tasks.variation import Variation

if TYPE_CHECKING:
    import pandas as pd

    from glassfold.data.readers.toml import Entries
    from glassfold.drawing.diagram import Diagram
    from glassfold.review.certificates.checking import CertificateCheck
    from glassfold.review.certificates.issuing import Issuer
    from glassfold.review.circuits import Circuit
    from glassfold.review.guarantees.claims import Columns
    from glassfold.review.guarantees.counterfactual import Counterfactual
    from glassfold.review.guarantees.guarantee import Guarantee
    from glassfold.review.guarantees.sufficient import SufficientReason
    from glassfold.review.proofs import Proofs
    from glassfold.review.reasons import Reasons
    from glassfold.review.validation.comparison import Comparison
    from glassfold.review.validation.dossier import Report
    from glassfold.review.validation.drift import Drift
    from glassfold.review.validation.profile import Profile
    from glassfold.serve.replaying import Replay
    from glassfold.serve.service import Service
    from glassfold.tasks.language.prompts import Prompts

_BASELINE = "baseline."


@final
@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained network with its preprocessing and its baselines, as `gf.train` returns it.

    Its methods take data in the form that it was trained on. `net` is the network, from the raw
    numbers to the target's own units. `evaluation` has the scores on the test rows, `history` has
    the losses of each epoch, `notes` says what was done to the data, and `task` names the kind of
    task.

    Example:
        >>> import pandas as pd
        >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
        >>> model = gf.train(data, target="pet", epochs=1)
        >>> model.task, model.net.cod, model.evaluation.rows
        ('table', Array(2), 12)
    """

    net: Network
    evaluation: Evaluation  # on the test rows
    history: list[dict[str, float]]
    notes: list[str]  # what was done to the data
    _task: Task
    _baselines: Mapping[str, Network]
    _origin: Origin
    _trained_for: Variation | None
    _note_fields: tuple[tuple[Any, ...], ...] = ()  # of the `Note` behind each of the `notes`
    _policy: Policy = NO_POLICY
    # The file that it was loaded from, with that file's `_stamp`. A changed copy has none.
    _file: tuple[Path, object] | None = field(default=None, init=False)

    @property
    def task(self) -> str:
        return self._task.name

    @property
    def claims(self) -> list[dict[str, Any]]:
        """The claims that it was made to keep, each with its keys as in a claims file.

        Each also has what was measured then, on so many `rows`: how many it `acts_on`, the
        `changed_decisions`, and the `cost` by which the `metric` got worse. Of an order that was
        trained in, the counts are None and the cost `is_estimate`.
        """
        return self._policy.listed()

    @property
    def prompts(self) -> Prompts:
        """A language model's tokenizer, with its chat template.

        `encode(text).tokens` is a prompt for `net` or `gf.decode`, and `decode(tokens)` is text.
        """
        return ContinuesTexts.require(self._task, "The attribute prompts").prompts

    def _describe_claims(self) -> str:
        table = self._policy.describe()
        return table and f"Every claim is proved.\n{table}"

    def predict(
        self,
        data: Data,
        *,
        best: int | None = None,
        alignment: bool = False,
        reasons: int | None = None,
        wording: Entries | None = None,
        strict: bool = False,
        coverage: float | None = None,
        future: Data | None = None,
        tokens: int | None = None,
    ) -> Predictions:
        """Predict for each row of a file or a DataFrame. Columns are matched by name.

        Args:
            data: The inputs, in the form that the model was trained on, or as a list: of texts, of
                pictures (files, Pillow images or arrays), or of dicts by column. They need no
                labels. A forecast takes the series so far, and predicts the steps after its end.
            best: For a translation, how many of the likeliest translations to list for each source.
            alignment: For a translation, whether to give the attention over the source of each
                token of the first translation.
            reasons: For a table, how many of its main reasons to give for each row: the columns
                that speak most for its class, or against the favourable class if one was named, or
                that move its quantity most.
            wording: With `reasons`, a TOML file that groups columns under a sentence and a code, or
                a list with a dict for each of its `[[reason]]` tables.
            strict: For a table, whether to leave each flagged row undecided. Its prediction is then
                None, and the other rows are decided as usual.
            coverage: For a table's quantity, the share of rows whose interval is to hold the
                truth. By default it is 0.9.
            future: For a forecast, the known columns at each step of the horizon, unless the last
                rows of `data` give them beside a blank target.
            tokens: For a language model, the most tokens to write after each prompt. By default it
                is 50. The prediction is the greedy continuation, without the prompt.

        Returns:
            The labels or numbers in order, which read as a list and as a NumPy array. Their
            `to_frame()` and `to_dict()` add probabilities, dates, intervals and reasons. A table's
            `flags` name the cells of each row that are blank, unreadable, unseen or out of range.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=30)
            >>> list(model.predict(pd.DataFrame({"kg": [1.0, 14.0]})))
            ['cat', 'dog']
        """
        task, net = self._task, self.net
        asked = Annotations(reasons, coverage, wording, bool(strict))
        with self._reading(), adding_up():
            parts = self._predict_annotated(data, asked) if asked.given() else None
            if tokens is not None:
                ContinuesTexts.require(task, "The option tokens")
            if best is not None or alignment:
                translator = RanksTranslations.require(task, "The option best or alignment")
                return translator.predict_n_best(net, data, best, alignment)
            if future is not None:
                return Forecasts.require(task, "The option future").forecast(net, data, future)
            if isinstance(task, ContinuesTexts):
                return task.continue_texts(net, data, tokens)
            return concatenate_predictions(parts, data) if parts else task.predict(net, data)

    def _predict_in_parts(self, data: Data, **options: Any) -> Iterator[Predictions]:
        """Yield the predictions of `predict` in parts, so that a large file is never held whole."""
        is_counted = any(options.get(name) is not None for name in ("best", "tokens"))
        if is_counted or options.get("alignment") or options.get("future"):
            yield self.predict(data, **options)
            return
        asked = Annotations(**{key: options[key] for key in Annotations._fields if key in options})
        with self._reading(), adding_up():
            if asked.given():
                yield from self._predict_annotated(data, asked)
            else:
                yield from self._task.predict_in_parts(self.net, data)

    def _predict_annotated(self, data: Data, asked: Annotations) -> Iterator[Predictions]:
        task = GivesReasons.require(self._task, f"The option {asked.given()[0]}")
        return task.predict_annotated(self.net, data, asked)

    def warm_up(self, data: Data | None = None, **options: Any) -> None:
        """Do ahead of time whatever a first prediction would wait for, such as compiling.

        Args:
            data: Inputs like those that are to come, as many as a call will have. A model of a
                table needs none.
            **options: Those that `predict` will get, such as `reasons`.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=30)
            >>> model.warm_up()
            >>> list(model.predict([{"kg": 14.0}]))
            ['dog']
        """
        with holding_notes():
            for each in self._task.warm_up_inputs(data):
                self.predict(each, **options)

    def serve(
        self,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        strict: bool = False,
        log: PathLike | None = None,
        timeout: float = 30,
        workers: int = 1,
        name: str | None = None,
        allow_host: Names | None = None,
        wait: bool = True,
    ) -> Service:
        """Answer requests over HTTP, until Ctrl-C or SIGTERM. This needs the extra `serve`.

        Args:
            host: The address to listen on. By default only this machine can reach the service.
            port: The port. With 0 a free one is chosen.
            strict: For a table, whether to leave every flagged row undecided.
            log: A .jsonl file, to which each decision is added before it is sent, for `replay`.
            timeout: The seconds that the model may spend on one request.
            workers: How many processes to start for each kind of request: small predictions,
                large ones, and counterfactuals.
            name: The model's name in the Open Inference Protocol's routes. By default it is that
                of its file, or "model".
            allow_host: Names by which clients may call the service, beside localhost.
            wait: If False, return once the service is ready, and leave it running.

        Returns:
            The service, with its `url`. `stop()` or the end of a `with` block stops it.

        Example:
            >>> import pandas as pd, urllib.request
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=30)
            >>> body, headers = b'{"rows": [{"kg": 14}]}', {"Content-Type": "application/json"}
            >>> with model.serve(port=0, log="pets.jsonl", wait=False) as service:
            ...     request = urllib.request.Request(f"{service.url}/predict", body, headers)
            ...     urllib.request.urlopen(request).read()
            b'{"predictions":["dog"],...
            >>> model.replay("pets.jsonl").same
            True
        """
        for package in "uvicorn", "starlette", "pydantic", "httptools":
            require_extra(package, "serve")
        from glassfold.serve.service import Service, settings_of

        file = self._file[0] if self._file else None
        settings = settings_of(name, file, self._file_checksum(), strict, timeout, log)
        service = Service(self, settings, (host, port), names_in(allow_host), log, workers)
        if wait:
            service.wait()
        return service

    def replay(self, log: PathLike, *, within: float = 0.0) -> Replay:
        """Put the requests in a log of `serve` to this model, and find which answers differ.

        Args:
            log: The log, which may be gzipped. Another model may have written it.
            within: By how much a number may differ, and still count as the same.

        Returns:
            A result that prints as a summary. `same` says whether every answer was, `counts` has
            how many differences there are under each key, and `differences` lists them. It also
            has the requests that this model `refused`, and the lines that are `damaged`.
        """
        require_extra("pydantic", "serve")
        from glassfold.serve.replaying import replay

        return replay(self, self._file_checksum(), log, within)

    def evaluate(self, data: Data, *, training_data: Data | None = None) -> Evaluation:
        """Score the network and its baselines on labelled data.

        Args:
            data: A file, a folder or a DataFrame like the training data, with its targets.
            training_data: The data that the model was trained on. A model holds no row, so it needs
                this to tell which rows of other data it has seen. Without, it estimates how many.

        Returns:
            An evaluation, which prints as a table. `metrics` has the network's scores by name,
            `baselines` has those of each baseline, and `verdict` compares them in a sentence. Of
            the `rows` scored, it counts those that were `seen` in training, and `unseen` scores the
            others if enough are left. `seen_estimate` counts, roughly, seen rows that it cannot
            tell from the rest. A forecast's `metrics` are one step ahead, and its
            `horizon_metrics` are over the whole horizon, with their details in `backtest`.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> scores = model.evaluate(data)
            >>> scores.rows, scores.seen, scores.baselines["majority"]["accuracy"]
            (60, 48, 0.5)
        """

        with self._reading():
            return evaluate_model(self._parts, data, _as_list(training_data))

    def explain(
        self,
        data: Data,
        *,
        row: int | None = None,
        method: str = "deeplift",
        output: str | int | None = None,
        against: str | None = None,
        logits: bool = False,
        tokens: int | None = None,
        baseline: Data | None = None,
        inside: str | None = None,
        confirm: int | None = None,
        plot: PathLike | None = None,
        lens: bool = False,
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
        margin: float | None = None,
        fixed: Columns = None,
        only_up: Columns = None,
        only_down: Columns = None,
        max_changes: int | None = None,
        count: int | None = None,
        where: Columns = None,
        timeout: float | None = None,
        step: int | None = None,
        certificate: PathLike | None = None,
        **options: Any,
    ) -> Reasons | SufficientReason | Counterfactual:
        """Explain one row's prediction by a score for each feature, or rank the features over all.

        For one row it can instead find a sufficient reason or a counterfactual, with a proof.

        Args:
            data: A file, a folder or a DataFrame like the training data. It needs no labels.
            row: The row to explain, counted from 1. Without it, features are ranked by their mean
                absolute score.
            method: The method, by its name in `gf.explain`. Under the default, a model's trees get
                their exact Shapley values.
            output: A class to explain in place of the predicted one. For a language model, a text
                that follows the prompt, such as " Paris", in place of the model's own answer.
                For a model that tags words or answers questions, some words of the row, or their
                offsets as "START:END".
            against: For a language model, another text. What is explained is then the
                log-probability of `output` less that of this.
            logits: For a language model, whether to explain logits, and not log-probabilities.
            tokens: For a language model, the most tokens of its own answer. By default it is 50.
            baseline: Data whose rows to compare with: up to 100 of them, or all for trees. By
                default each task has its own, such as stand-ins for the training rows of a table.
                A language model also takes one prompt. No other model of words takes any.
            inside: For a transformer, "layers", "heads" or "neurons", to score each of those too,
                as `parts`. Over several rows, each gets its mean score.
            confirm: With `inside`, how many parts with the largest scores to measure by patching.
            plot: With `inside`, a .svg or .png file in which to draw layers against positions.
            lens: For a language model, whether to add what each layer would answer, as `lens`.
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
            margin: How far past the threshold, or into the range, a counterfactual must get. By
                default it is 0.1 in log-odds, or about 2% of a quantity's standard deviation.
            fixed, only_up, only_down: Columns that a counterfactual may not change, lower or raise.
            max_changes: The most columns that a counterfactual may change.
            count: How many counterfactuals to seek. They change different columns.
            where: Conditions such as "age>=60" or "region=north,east", which narrow the domain.
            timeout: The seconds to spend on either. By default a sufficient reason gets 5, or 60
                for a picture. A counterfactual gets up to 10, and less if its bound is loose.
            step: For a forecast, how many steps ahead each row is forecast. By default it is 1, but
                a row after its series' last target is forecast from there.
            certificate: For a sufficient reason or a counterfactual: a file to write the evidence
                to, for `check`. It holds the row.
            **options: The method's own options, as in `gf.explain`.

        Returns:
            The reasons, which print as a table. `scores` has a dict for each feature, with its
            `feature` and `score`, and `to_frame()` gives them as a DataFrame. `explained` names the
            output. A row's scores share out `output − baseline_output`, if the method promises a
            sum, and `residual` is what they miss.

            A sufficient reason has the names as `sufficient`, and `minimal` says whether it is
            proved that none can be dropped. A counterfactual has the row as `counterfactual`, or
            None, with its `prediction`, its `changes` and its `distance`; and `least_distance` is
            a proved bound on how near any can be. With `count`, the others are its `alternatives`.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> reasons = model.explain(data, row=1)
            >>> (kg,) = reasons.scores
            >>> kg["feature"], abs(reasons.baseline_output + kg["score"] - reasons.output) < 1e-4
            ('kg', True)
        """
        if isinstance(self._task, ReadsBaselines):
            if inside is not None or lens:
                raise GlassfoldError(
                    "--inside and --lens are for a whole model, and not for a circuit, whose edges "
                    "were scored when it was found. Leave them out."
                )
            task, net = self._task.for_row(self.net, data := self._task.read(data), row)
            self = replace(self, net=net, _task=task)
        common: dict[str, Any] = {"row": row, "step": step, "seed": seed}
        for_scores: dict[str, Any] = {"output": output, "baseline": baseline, "sample": sample}
        for_scores |= {"similar_to": similar_to, "check": check or None}
        for_prompts: dict[str, Any] = {
            "against": against,
            "logits": logits or None,
            "tokens": tokens,
        }
        for_parts: dict[str, Any] = {"inside": inside, "confirm": confirm, "lens": lens or None}
        for_proof: dict[str, Any] = {"within": within, "radius": radius, "to": to, "where": where}
        for_proof |= {"fixed": fixed, "only_up": only_up, "only_down": only_down}
        for_proof |= {"margin": margin, "max_changes": max_changes, "count": count}
        for_proof |= {"timeout": timeout, "certificate": certificate}
        for name in (name for name, value in for_prompts.items() if value is not None):
            ContinuesTexts.require(self._task, f"The option {name}")
        with self._reading():
            if sufficient or counterfactual or _is_any_given(for_proof):
                from glassfold.review.proved_reasons import explain_with_proof

                for_proof |= {"sufficient": sufficient, "counterfactual": counterfactual}
                has_score_options = method != "deeplift" or _is_any_given(
                    for_scores | for_parts | options | {"plot": plot}
                )
                for_proof |= {"has_score_options": has_score_options, "issuer": self._issuer}
                return explain_with_proof(self._parts, data, **common, **for_proof)
            from glassfold.review.inner_scores import Looking

            for_scores["looking"] = Looking(**for_parts, plot=plot).checked(method, self._task)
            if isinstance(self._task, ContinuesTexts):
                from glassfold.review.prompt_scores import explain_prompts

                for_prompts |= common | for_scores | {"progress": progress}
                reasons = explain_prompts(self._parts, data, method, options, **for_prompts)
            else:
                from glassfold.review.explaining import score_features

                for_scores |= common | {"progress": progress}
                reasons = score_features(self._parts, data, method, options, **for_scores)
        if plot is not None:
            reasons.plot(plot)
        return reasons

    def patch(self, values: Mapping[Any, Any]) -> Model:
        """Return a language model with some of its inner values fixed or changed.

        It predicts, explains, saves and exports as this one does, which is left as it is. For the
        network of any other model, use `gf.patch(model.net, values)`.

        Args:
            values: The new value for each place, as for `gf.patch`. `{"layer_9.head_9": 0}` removes
                a head, and `{"layer_6": lambda x: x + vector}` steers the residual stream.

        Returns:
            A new Model, whose `notes` name the places.
        """
        from glassfold.patching.patch import patch

        ContinuesTexts.require(self._task, "Model.patch")
        new = replace(self, net=patch(self.net, values))
        done = [Note(f"It was patched at {listed(values)}.")] if values else []
        return new._with_notes([*self._notes, *done])

    def circuit(
        self,
        data: Data,
        *,
        edges: int = 300,
        test: Data | None = None,
        largest: bool = False,
        seed: int = 0,
        out: PathLike | None = None,
        progress: bool | None = None,
    ) -> Circuit:
        """Find the edges between a language model's heads and MLP layers that carry a behaviour.

        One pass scores every edge. The best are kept, and judged by patching all the others.

        Args:
            data: Rows with a `text`, a `baseline` of as many tokens, and the continuations `output`
                and `against`. The behaviour is the log-probability of `output`, less that of any
                `against`.
            edges: The most edges to keep.
            test: Other such rows, to judge the circuit on. Without them, a third of the texts in
                `data` are held back for that.
            largest: Whether to keep the largest scores of either sign. By default the edges for
                and against the behaviour are balanced, so that the faithfulness comes near 1.
            seed: It decides which rows are held back, and which the balance is tried on.
            out: A file to write, as the result's `save` does.
            progress: Whether to show a progress bar. By default one shows in a terminal.

        Returns:
            The circuit, which prints as a summary and displays as a picture. It has its `edges`,
            and its `faithfulness`: the share of the difference between texts and baselines that it
            keeps on the `judging_rows`. `net` and `model` run it, `to_frame()` has the score of
            every edge, and `save(path)` writes a picture (.svg) or the model (.gf).
        """
        from glassfold.review.circuits import find_circuit

        def as_model(task: Task, net: Network, note: str) -> Model:
            scores = Evaluation(task.name, 0, {}, {})
            return replace(self, net=net, evaluation=scores, _task=task)._with_notes([Note(note)])

        if out is not None:
            check_circuit_ending(out)
            check_writable(out, [self._unchanged_file])
        with self._reading():
            found = find_circuit(self._parts, data, edges, test, largest, seed, progress, as_model)
        if out is not None:
            found.save(out)
        return found

    def draw(
        self,
        data: Data | None = None,
        *,
        row: int | None = None,
        depth: int | None = None,
        unroll: int | None = None,
        step: int | None = None,
    ) -> Diagram:
        """Draw the network. With `data` and a `row`, connections are coloured by relevance.

        With no arguments, an additive model is drawn as one plot of each column's effect instead.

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
        from glassfold.review.diagrams import draw_model

        with self._reading():
            return draw_model(self._parts, data, row, depth, unroll, step)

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
        network: Mapping[str, Model | Network | PathLike]
        | Model
        | Network
        | PathLike
        | None = None,
        increasing: Columns = None,
        decreasing: Columns = None,
        ignores: Columns = None,
        range: str | tuple[float | None, float | None] | None = None,
        always: object = None,
        agrees_with: Model | PathLike | None = None,
        where: Columns = None,
        output: object = None,
        step: int | None = None,
        claims: Entries | None = None,
        certificate: PathLike | None = None,
    ) -> Proofs | Guarantee:
        """Prove a claim about the model, or find a counterexample.

        The claim may be about every input in the model's domain, about each row of `data`, or that
        a row's prediction holds when its inputs vary. With no arguments, prove what the model was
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
            network: For a VNN-LIB file with several networks, of which this model is the first:
                the others by name, as in `{"g": "pruned.onnx"}`. A lone one needs no name.
            increasing, decreasing: Columns, as each of which rises the quantity or the positive
                class's probability never falls, or never rises.
            ignores: Columns, each of which never changes the decision, or the quantity.
            range: "LOW:HIGH" or a pair, which always holds that quantity or probability.
            always: The class that is always the decision.
            agrees_with: Another model or its file, which makes the same decisions.
            where: Conditions such as "age>=60" or "region=north,east", which narrow the region.
            output: The class whose probability is meant, in place of the positive one.
            step: For a forecast, how many steps ahead each row is forecast, as in `explain`.
            claims: A claims file, or its claims as a list of dicts. `guarantees` then has a result
                for each, with its `name`.
            certificate: A file to write the evidence to, for `check`. A model that can have none is
                refused at once. The result's `certificate` has the `file`, and what is `left_out`.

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
        from glassfold.review.competition import further_networks

        options: dict[str, Any] = {"row": row, "vary": vary, "radius": radius, "within": within}
        options |= {"networks": further_networks(data, network, _as_network)}
        options |= {"increasing": increasing, "decreasing": decreasing, "ignores": ignores}
        options |= {"range": range, "always": always, "agrees_with": agrees_with, "where": where}
        options |= {"output": output, "step": step, "claims": claims, "certificate": certificate}
        return self._verify(data, timeout=timeout, seed=seed, results=results, **options)

    def _verify(self, data: Data | None, **options: Any) -> Proofs | Guarantee:
        """Run `verify`, also accepting the command line's option `out`."""
        from glassfold.review.verifying import VerifyOptions, verify_and_certify

        with self._reading():
            given = VerifyOptions(**options)
            return verify_and_certify(self._parts, data, given, load_reference, self._issuer)

    def check(
        self, certificate: PathLike, *, other: Model | PathLike | None = None
    ) -> CertificateCheck:
        """Check a certificate against this model, with the independent checker `glassfold_check`.

        Args:
            certificate: A file that `verify`, `explain` or `report` wrote.
            other: The model that a claim says this one agrees with, or its file. Without it, the
                certificate's own copy of that model is used.

        Returns:
            A result that is true if the certificate is `valid`. Its `statement` is then what was
            checked, in the checker's own words. Otherwise its `reason` names the step that fails.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", net="forest")
            >>> model.verify(always="dog", where="kg>=12", certificate="dogs.cert").verdict
            'proved'
            >>> model.check("dogs.cert").valid
            True
        """
        from glassfold.review.certificates.checking import check_certificate

        second = other._file_content() if isinstance(other, Model) else other
        return check_certificate(self._file_content(), certificate, second)

    def repair(
        self,
        data: Data,
        *,
        claims: Entries | None = None,
        threshold: float | None = None,
        costs: Sequence[float] | str | None = None,
    ) -> Model:
        """Make a table model keep some claims, or change its threshold, with no retraining.

        It changes as few of the decisions on `data` as it can, and `compare` lists them. The claims
        that the model keeps already still hold, but for any that a new one of its name replaces.

        Args:
            data: A file or a DataFrame like the training data, with its targets.
            claims: A claims file, or its claims as a list of dicts.
            threshold: The probability above which the positive class is predicted.
            costs: What a false positive and a false negative cost, which sets the threshold.

        Returns:
            A new Model, of which every claim is proved. Its `evaluation` is on `data`, and its
            `claims` say what each cost there.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", net="forest")
            >>> rule = {"name": "No cat is that heavy", "always": "dog", "where": "kg>=7"}
            >>> repaired = model.repair(data, claims=[rule])
            >>> repaired.verify().verdict, repaired.claims[0]["changed_decisions"]
            ('proved', 2)
        """
        from glassfold.model.keeping_claims import repair

        data = self._read_once(data)
        with self._reading():
            parts = repair(self._parts, data, claims, threshold, costs, load_reference)
            evaluation = evaluate_model(parts, data, [])
        done = Note(f"It was repaired on {name_of(data)}, and its test scores are from there.")
        new = replace(self, net=parts.net, evaluation=evaluation, _task=parts.task)
        new = replace(new, _origin=replace(parts.origin, is_repaired=True), _policy=parts.policy)
        return new._with_notes([*(n for n in self._notes if n.text != done.text), done])

    def report(
        self,
        data: Data,
        path: PathLike,
        *,
        vary: Vary | None = None,
        radius: float | None = None,
        within: float | str | None = None,
        protected: Names | None = None,
        no_rows: bool = False,
        training_data: Data | None = None,
        claims: Entries | None = None,
        fail_on: str | None = None,
        certificates: PathLike | None = None,
    ) -> Report:
        """Write one HTML file for a reviewer. It opens with its findings, and then checks the data,
        and scores, explains and verifies the model on it.

        Args:
            data: A file, a folder or a DataFrame like the training data, with its targets. Rows
                that were seen in training are left out, unless too few others remain.
            path: The HTML file to write.
            vary, radius: How far the named columns may move, and how far every other number may,
                as in `verify`. Without either, a model that was trained for proof uses what it was
                trained for, and any other lets its inputs vary a little.
            within: For a numeric output, the claim that it moves by at most this much.
            protected: Columns whose groups to compare, beside those that training named.
            no_rows: Whether to leave out every row of `data`, such as the worked examples, and
                every cell, category or word that fewer than three rows hold.
            training_data: The data that the model was trained on, as for `evaluate`.
            claims: A claims file, or its claims as a list of dicts, to prove in place of those that
                the model remembers.
            fail_on: "high", "medium" or "low". The result has `failed` if a finding is that severe.
            certificates: A folder, in which each claim gets a certificate. The report says whether
                the checker accepted it.

        Returns:
            The report's `findings`, worst first: each a dict of `kind`, `columns`, `message` and
            `severity`.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> new = data.assign(kg=data["kg"] + 0.1)
            >>> model.report(new, "pets.html", vary={"kg": 0.5}).findings  # doctest: +SKIP
        """
        from glassfold.report.page import page
        from glassfold.review.validation.certificate_folder import CertificateFolder
        from glassfold.review.validation.claim_checks import ClaimChecks
        from glassfold.review.validation.dossier import (
            Report,
            ReportOptions,
            TrainingRecord,
            build_dossier,
        )
        from glassfold.review.validation.gate import Gate
        from glassfold.verification.guarantees.trails import keeping_trails

        refuse_language_model(self._task, "A report")
        gate = Gate.of(fail_on)
        check_ending(path, HTML)
        given = data, training_data, *claim_files(claims), self._unchanged_file
        check_writable(path, inputs := [x for x in given if isinstance(x, str | os.PathLike)])
        folder = None
        if certificates is not None:
            folder = CertificateFolder(self._issuer, certificates, [path, *inputs])
        asked = Variation.of(vary, radius) or self._trained_for
        variation, is_asked = (
            asked or self._parts.default_variation(),
            bool(asked) or within is not None,
        )
        kept = self._origin, self.evaluation, self.history, self._notes, self._profile()
        record = TrainingRecord(self._task, self.net, self._baselines, *kept, self._file_checksum())
        with self._reading() as notes:
            near = variation and self._parts.perturbation(variation)
            with keeping_trails() if folder else contextlib.nullcontext():
                proved = ClaimChecks.of(self._parts, claims, load_reference)
            request = ReportOptions(
                near,
                is_asked,
                within,
                names_in(protected),
                not no_rows,
                _as_list(training_data),
                proved,
                folder,
                variation,
            )
            contents = build_dossier(record, data, request)
        write_atomically(path, page(record, contents, notes).encode())
        findings = [finding.to_dict() for finding in contents.findings]
        return gate.applied(Report(findings, contents.whole.verdict))

    def drift(self, data: Data, *, fail_on: str | None = None) -> Drift:
        """Measure how far new rows have shifted from the training rows. They need no labels.

        Args:
            data: A file, a folder or a DataFrame like the training data. If it has labels, the
                model is scored on it too.
            fail_on: "high", "medium" or "low". The result has `failed` if a finding is that severe.

        Returns:
            A result that prints as a table. Each of its `columns` has the `column`, its population
            stability index `psi`, whether it has `drifted`, and the `severity`. `predictions` says
            the same of the model's answers, with the columns that account for their shift.
            `decisions` has each class's rate, and `scores` the metrics, beside what they were.
            `outside_domain` is the share of the rows that the model's guarantees do not reach.
            `findings` are as in a report.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> model.drift(data[["kg"]]).drifted, model.drift(data[["kg"]] + 9).drifted
            ([], ['kg'])
        """
        from glassfold.review.validation.drift import measure_drift
        from glassfold.review.validation.gate import Gate

        refuse_language_model(self._task, "A check for drift")
        gate = Gate.of(fail_on)
        if (profile := self._profile()) is None:
            raise GlassfoldError(
                "This model keeps no profile (histograms) of its training data, so drift cannot "
                "be measured. Train it again, or import it again with --data."
            )
        if self._origin.profile is None:
            warn(
                "This model was saved without histograms of its training data, so drift was "
                "measured against a few made-up rows that resemble that data. Only a large shift "
                "will show. For a finer check, train or import the model again."
            )
        if self._origin.imported:
            warn(
                f"The model was imported, so the rows of {self._origin.name} stand in for its "
                "training rows."
            )
        with self._reading():
            return gate.applied(measure_drift(self._parts, profile, self.evaluation, data))

    def compare(
        self,
        other: Model | PathLike,
        data: Data,
        *,
        within: float | None = None,
        scores: str | None = None,
        training_data: Data | None = None,
        other_training_data: Data | None = None,
        fail_on: str | None = None,
    ) -> Comparison:
        """Score this model and another on the same rows, and find the rows whose answers differ.

        Args:
            other: A model of the same target, or its file. For a model that is known only by its
                scores, "column:NAME" names their column in `data`.
            data: A file, a folder or a DataFrame that both can read, with its targets.
            within: How far a quantity may move and still count as the same answer. By default it
                is a tenth of the target's standard deviation.
            scores: What that column holds: "probability", "percent", "log-odds", "ranking",
                "class" or "quantity". Add the class that a higher number stands for, as in
                "ranking:repaid". By default both are read from the data, as `assumed` then says.
            training_data: The data that this model was trained on, as for `evaluate`.
            other_training_data: The data that the other was trained on, if that is not the same.
            fail_on: "high", "medium" or "low". The result has `failed` if a finding is that severe.

        Returns:
            A comparison, which prints as a table. `metrics` has the scores of each model.
            `difference` is the other's score less this one's on the main `metric`, and `interval`
            is its paired 95% interval. `changed` is the share of the rows whose answer differs,
            `to_frame()` lists them, and `slices` says where they gather. `findings` say if the
            other model scores worse, or makes a decision at another rate. Against a column of
            scores, they are about this model.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> same = model.compare(model, data)
            >>> same.metric, same.difference, same.interval, same.changed
            ('auc', 0.0, [0.0, 0.0], 0.0)
        """
        from glassfold.review.validation.gate import Gate

        gate, learnt_from = Gate.of(fail_on), (training_data, other_training_data)
        return gate.applied(self._compare(other, data, within, scores, None, learnt_from))

    def _compare(
        self,
        other: Model | PathLike,
        data: Data,
        within: float | None,
        scores: str | None,
        paths: list[str] | None,
        training_data: tuple[Data | None, Data | None],
    ) -> Comparison:
        from glassfold.review.validation import comparing

        refuse_language_model(self._task, "A comparison")
        mine, theirs = map(_as_list, training_data)
        names = paths or ["the first model", "the second model"]
        first = comparing.Contender(names[0], self._task, self.net, self._origin, mine)
        if isinstance(other, str) and other.startswith("column:"):
            if theirs:
                raise GlassfoldError(
                    "Rows that the other model saw cannot be found from its scores. Leave out "
                    "other_training_data, and give data that it was not trained on."
                )
            with self._reading():
                column = other.removeprefix("column:")
                return comparing.compare_with_column(first, column, scores, data, within)
        if scores is not None:
            raise GlassfoldError(
                "The option scores is only for another model given as column:NAME."
            )
        other = _as_model(other, "The other")
        both = [
            first,
            comparing.Contender(names[1], other._task, other.net, other._origin, theirs or mine),
        ]
        comparing.check_alike(self._task, other._task)
        with self._reading():
            read = self._task.read(data)
        with other._reading():  # each names the columns of a file with no header in its own way
            again = read if getattr(read, "has_header", False) else other._task.read(data)
            return comparing.compare(both, data, [read, again], within)

    def _read_once(self, data: Data) -> Data:
        """Read a table model's data, for several calls to share."""
        with self._reading():
            return self._task.read(data) if isinstance(self._task, Tabular) else data

    def _read_from(self, path: PathLike) -> Model:
        """Remember the file that a model was just read from, and return the model."""
        object.__setattr__(self, "_file", (Path(path).absolute(), _stamp(Path(path))))
        return self

    @property
    def _unchanged_file(self) -> Path | None:
        """The file that the model was read from, if that is still as it was."""
        is_same = self._file and self._file[1] and _stamp(self._file[0]) == self._file[1]
        return self._file[0] if self._file and is_same else None

    @contextlib.contextmanager
    def _as_file(self) -> Iterator[Path]:
        """Give the model's file, or if it has none, one that `save` has written."""
        if path := self._unchanged_file:
            yield path
            return
        with tempfile.TemporaryDirectory() as folder:
            self.save(path := Path(folder) / "model.gf")
            yield path

    def _file_checksum(self) -> str:
        with self._as_file() as path:
            return fingerprint(path)

    def _file_content(self) -> bytes:
        with self._as_file() as path:
            return read_unzipped(path)

    @property
    def _issuer(self) -> Issuer:
        from glassfold.review.certificates.issuing import Issuer

        return Issuer(self._task, self._file_content, self._unchanged_file)

    def _for_storage(self) -> Model:
        """Return a copy of the model to save or pickle, whose notes quote no training data.

        The notes of a model from an earlier release stay as they are, until it is cleaned.
        """
        if self._origin.sketch is None:
            return replace(self)
        return self._with_notes(redact_notes(self._notes, self._origin, self._task.target))

    @property
    def _notes(self) -> list[Note]:
        """The model's `notes` as `Note` objects, which also say what kind of note each is."""
        known = {fields[0]: Note(*fields) for fields in self._note_fields}
        return [known.get(text) or upgrade_note(text) for text in self.notes]

    def _with_notes(self, notes: Sequence[Note]) -> Model:
        # Plain tuples, so that a pickle names no class.
        fields = tuple(map(tuple, notes))
        return replace(self, notes=[note.text for note in notes], _note_fields=fields)

    def _profile(self) -> Profile | None:
        from glassfold.review.validation.profile import Profile

        saved = self._origin.profile
        return Profile.of_stand_ins(self._task) if saved is None else Profile.from_json(saved)

    def export(
        self,
        path: PathLike,
        *,
        whole_horizon: bool = False,
        dialect: str | None = None,
        mlflow: bool = False,
    ) -> float | None:
        """Write the model as ONNX or as SQL, by the file's ending, or as a folder for MLflow.

        ONNX has the numeric preprocessing, vocabularies and labels, and needs the onnx package. SQL
        is for an additive model or a forest, and is one SELECT from a table named `input`.

        Args:
            path: The file to write, such as "model.onnx" or "model.sql", or the new folder.
            whole_horizon: For ONNX, whether a recurrent forecast of one series gives every step, as
                all other forecasts do, and not only the first.
            dialect: For SQL, "postgres", "duckdb" or "sqlite". By default it is "postgres".
            mlflow: Whether to write an MLflow model. This needs the mlflow-skinny package.

        Returns:
            For ONNX, the largest difference from the model in a trial run, if onnxruntime is
            installed. Otherwise None.

        Example:
            >>> import pandas as pd, sqlite3
            >>> from pathlib import Path
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", net="forest")
            >>> difference = model.export("pets.onnx")
            >>> difference is None or difference < 1e-4
            True
            >>> model.export("pets.sql", dialect="sqlite")
            >>> query = "WITH input AS (SELECT 14.0 AS kg) " + Path("pets.sql").read_text()
            >>> sqlite3.connect(":memory:").execute(query).fetchone()[0]
            'dog'
        """
        from glassfold.model.exporting import export

        return export(self, path, whole_horizon, dialect, mlflow)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[list[Note]]:
        """Within this block, read data as having the training file's layout, and collect any notes.

        The layout is the file's column names, and whether it had a header.
        """
        layout = {"trained_on": tuple(self._origin.columns), "had_header": self._origin.had_header}
        with assuming(**layout), keeping_notes() as notes:
            yield notes

    @property
    def _parts(self) -> ModelParts:
        learnt = self._task, self.net, self._baselines, self._origin
        return ModelParts(*learnt, self._trained_for, self._policy)

    @property
    def _is_bare(self) -> bool:
        """Whether this model only wraps a network, with no column names, labels or target."""
        return self._task.target is None

    def show(self, *, depth: int | None = None) -> str:
        """Describe the model as text: its target, its inputs, its network and its test scores.

        Args:
            depth: How many levels of the network's parts are listed. By default all are, but for
                a table's ensemble or additive network, which has hundreds.

        Returns:
            The text, as `glassfold show` prints it.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> print(model.show())
            Target of this table model
              pet: 2 classes, 'cat', 'dog'
            <BLANKLINE>
            Inputs
              kg  number from 0... to 14...
            <BLANKLINE>
            Parts
            ...
        """
        from glassfold.model.summary import summarise

        if self._is_bare:
            return outline(self.net, depth)
        return summarise(self._parts, self.evaluation, self.notes, depth)

    def tabulate(self, path: PathLike | None = None) -> pd.DataFrame:
        """List an additive model's shapes, so that a spreadsheet can work out its predictions.

        An imported linear model or scorecard is additive too. Any other model is refused.

        Args:
            path: A file to write the table to as CSV, as `glassfold show --out FILE.csv` does.

        Returns:
            The table. Its first rows state the rules by which it is read.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"pet": ["cat", "dog"] * 30, "kg": [4, 20] * 30})
            >>> data["kg"] += np.linspace(-0.3, 0.3, 60)
            >>> table = gf.train(data, target="kg", pairs=0, epochs=1).tabulate()
            >>> table[table.row == "category"].sort_values("points").category.tolist()
            ['cat', 'dog']
        """
        task = HasShapes.require(self._task, "A table of shapes")
        if path is None:
            return task.tabulate(self.net)
        check_ending(path, CSV)
        table = task.tabulate(self.net)
        write_atomically(path, as_csv(table).encode())
        return table

    def clean(self, training_data: Data | None = None) -> Model:
        """Copy a model from an earlier release, removing what could reveal its training rows.

        Earlier releases stored a checksum of each row, notes that quote cells, and every category
        and word. A model that was trained since needs no cleaning, and comes back as it is.

        Args:
            training_data: The data that it was trained on. Only with this can the categories and
                words that fewer than three rows hold be found. They are then read as unknown ones.

        Returns:
            The Model to save and share. Its network is unchanged, so the edges of its bins are
            still numbers that single rows held. Only training it again removes those.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> gf.train(data, target="pet", epochs=1).save("pets.gf")
            >>> gf.Model.load("pets.gf").clean(data).save("shared.gf")
        """
        from glassfold.core.primitives.forest import forests_in
        from glassfold.model.cleaning import IMPORTED_TREES, clean

        if self._origin.imported and forests_in(self.net):
            warn(f"Cleaning leaves trees as they are, so the file keeps {IMPORTED_TREES}.")
        with self._reading():
            task, origin, changes = clean(self._task, self._origin, training_data)
        notes = [*redact_notes(self._notes, origin, task.target), *map(Note, changes)]
        return replace(self, _task=task, _origin=origin)._with_notes(notes)

    def save(self, path: PathLike) -> None:
        """Write the model to one file. If that fails, what was at `path` is left as it was.

        Args:
            path: The file to write, such as "model.gf". `gf.Model.load` and the commands read it.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> model.save("pets.gf")
            >>> gf.Model.load("pets.gf").net == model.net
            True
        """
        if self._is_bare:
            model_file.save(self.net, path)
            return
        baselines = {_BASELINE + name: net for name, net in self._baselines.items()}
        stored = self._for_storage()
        description = {
            "task": to_json(self._task),
            "evaluation": asdict(self.evaluation),
            "history": self.history,
            "notes": stored.notes,
            # Older notes get none, so that `clean` can still find their numbers by their words.
            "note_kinds": [note.kind for note in stored._notes if stored._note_fields],
            "origin": asdict(self._origin),
            "trained_for": to_json(self._trained_for),
        }
        description |= {"policy": self._policy.to_json()} if self._policy.claims else {}
        networks = {MAIN: self.net, **baselines, **self._policy.networks}
        model_file.write(path, Contents(networks, description))

    @staticmethod
    def load(path: PathLike) -> Model:
        """Read a model from a file that `save` wrote. No code in the file is run.

        Args:
            path: The file to read. A bare network from `gf.save` is refused: open that with
                `gf.load`.

        Returns:
            The Model, with its network, preprocessing, baselines and test scores.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> model.save("pets.gf")
            >>> gf.Model.load("pets.gf").predict(data) == model.predict(data)
            True
        """
        model = load_model_or_network(path)
        if not isinstance(model, Model):
            raise GlassfoldError(
                f"{path} holds a bare network, with no columns or labels. Open it with gf.load."
            )
        return model

    def __repr__(self) -> str:
        if self._is_bare:
            return f"<Model: a bare network from {self.net.dom} to {self.net.cod}>"
        return f"<Model: {self.task} task, {self._task.target.describe()}>\n{self.evaluation}"


pickle_as_model(Model, Model._for_storage)


def _as_model(given: Model | PathLike, argument: str) -> Model:
    if not isinstance(given, Model | str | os.PathLike):
        raise GlassfoldError(f"{argument} must be a Model or its file, not {type(given).__name__}.")
    return given if isinstance(given, Model) else Model.load(given)


def _as_network(given: Model | Network | PathLike) -> Network:
    if not isinstance(given, Model | Network | str | os.PathLike):
        raise GlassfoldError(f"network must be a network or its file, not {type(given).__name__}.")
    opened = given if isinstance(given, Model | Network) else load_model_or_network(given)
    return opened.net if isinstance(opened, Model) else opened


def load_reference(other: Model | PathLike) -> Reference:
    """Open the model that a claim `agrees_with`."""
    model = _as_model(other, "agrees_with")
    return Reference(model._task, model.net, tuple(model._origin.columns))


def _is_any_given(options: Mapping[str, object]) -> bool:
    return any(value is not None for value in options.values())


def _as_list(data: Data | None) -> list[Data]:
    return [] if data is None else [data]


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return a file's size and time of modification, to tell later whether it has changed."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def load_model_or_network(path: PathLike) -> Model | Network:
    def interpret(contents: Contents) -> Model | Network:
        net, described = contents.networks[MAIN], contents.model
        if described is None:
            return net
        saved = contents.networks.items()
        baselines: Mapping[str, Network] = {
            k.removeprefix(_BASELINE): net for k, net in saved if k.startswith(_BASELINE)
        }
        boosting = from_json(described["task"].pop("trees", None))
        task, baselines = old_trees.upgrade(from_json(described["task"]), baselines, boosting)
        evaluation = Evaluation._of(described["evaluation"], task)
        history, notes, origin = described["history"], described["notes"], described["origin"]
        trained_for = from_json(described["trained_for"])
        origin = Origin.from_json({"is_repaired": tell_of_repair(notes)} | origin)
        kinds = tuple(zip(notes, described.get("note_kinds", ()), strict=False))
        model = Model(net, evaluation, history, notes, task, baselines, origin, trained_for, kinds)
        model = replace(model, _policy=Policy.from_json(described.get("policy"), contents.networks))
        return model._read_from(path)

    return model_file.read(path, interpret)
