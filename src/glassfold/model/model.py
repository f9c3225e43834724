"""A network together with its schema, its preprocessing and its baselines."""

from __future__ import annotations

import contextlib
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from glassfold.core.term import Network
from glassfold.data.conventions import assuming
from glassfold.data.kinds import Data
from glassfold.data.notes import adding_up, keeping_notes, warn
from glassfold.errors import GlassfoldError, GlassfoldWarning, aligned
from glassfold.files import PathLike, check_writable, write_atomically
from glassfold.formats import model_file
from glassfold.formats.endings import HTML, check_ending
from glassfold.formats.model_file import MAIN, Contents
from glassfold.model.reviewable import NOTHING_VARIES, Reviewable
from glassfold.review.evaluation import Evaluation, all_answers
from glassfold.review.origin import Origin, fingerprint, name_of
from glassfold.review.redaction import redact_notes
from glassfold.tasks.options import Names, Vary, names_in
from glassfold.tasks.predictions import Predictions, joined
from glassfold.tasks.protocol import Task
from glassfold.tasks.records import from_json, to_json
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import Perturbation, Variation

if TYPE_CHECKING:
    from glassfold.drawing.shapes import Shape
    from glassfold.review.guarantees.judged import Judged
    from glassfold.review.validation.comparison import Comparison
    from glassfold.review.validation.dossier import Report
    from glassfold.review.validation.drift import Drift
    from glassfold.review.validation.profile import Profile

_BASELINE = "baseline."


@final
@dataclass(frozen=True, eq=False, repr=False)
class Model(Reviewable):
    """What `gf.train` gives. `net` runs from the raw numbers to the target's own units.

    It holds the network together with its preprocessing and its baselines, so its methods take data
    in the form that it was trained on. `evaluation` has the scores on the test rows, `history` has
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
    # The file that it was loaded from, with that file's `_stamp`. A changed copy has none.
    _file: tuple[Path, object] | None = field(default=None, init=False)

    @property
    def task(self) -> str:
        return self._task.name

    def predict(
        self,
        data: Data,
        *,
        best: int | None = None,
        alignment: bool = False,
        reasons: int | None = None,
        coverage: float | None = None,
        future: Data | None = None,
    ) -> Predictions:
        """A prediction for each row of a file or a DataFrame. Columns are matched by name.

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
            coverage: For a table's quantity, the share of rows whose interval is to hold the
                truth. By default it is 0.9.
            future: For a forecast, the known columns at each step of the horizon, unless the last
                rows of `data` give them beside a blank target.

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
        with self._reading(), adding_up():
            if best is not None or alignment:
                return self._task.alternatives(self.net, data, best, alignment)
            if reasons is not None or coverage is not None:
                return joined(self._task.annotated(self.net, data, reasons, coverage), data)
            if future is not None:
                return self._task.forecast(self.net, data, future)
            return self._task.predict(self.net, data)

    def warm_up(self, data: Data | None = None, **options: Any) -> None:
        """Do ahead of time whatever a first prediction would wait for, such as compiling.

        Args:
            data: Inputs like those that are to come, as many as a call will have. A model of a
                table needs none for a single record.
            **options: Those that `predict` will get, such as `reasons`.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=30)
            >>> model.warm_up()
            >>> list(model.predict([{"kg": 14.0}]))
            ['dog']
        """
        with warnings.catch_warnings(action="ignore", category=GlassfoldWarning):
            for each in self._task.rehearsals(data):
                self.predict(each, **options)

    def evaluate(self, data: Data, *, training_data: Data | None = None) -> Evaluation:
        """The scores of the network and of its baselines, on labelled data.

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
        from glassfold.review.scores import evaluate
        from glassfold.review.seen import find_seen, note_chance_repeats

        with self._reading():
            task, examples = self._task, self._task.examples(data)
            answers = all_answers(task, self.net, self._baselines, examples)
            seen = find_seen(self._origin, task, examples, data, _as_list(training_data))
            note_chance_repeats(seen.by_chance)
            found = evaluate(task, answers, examples, seen.rows, (self.net, self._baselines))
        return replace(found, is_imported=bool(self._origin.imported), seen_estimate=seen.estimate)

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
        from glassfold.report.page import page  # only this needs Matplotlib
        from glassfold.review.validation.dossier import Asked, Record, Report, dossier

        check_ending(path, HTML)
        check_writable(path, [x for x in (data, training_data) if isinstance(x, str | os.PathLike)])
        variation = Variation.of(vary, radius) or self._trained_for or self._task.usual_variation()
        kept = self._origin, self.evaluation, self.history, self.notes, self._profile()
        record = Record(self._task, self.net, self._baselines, *kept, self._file_checksum())
        with self._reading() as notes:
            near = variation and self._perturbation(variation)
            asked = Asked(near, within, names_in(protected), not no_rows, _as_list(training_data))
            found = dossier(record, data, asked)
        write_atomically(path, page(record, found, notes).encode())
        return Report([own.to_dict() for own in found.findings], found.whole.verdict)

    def drift(self, data: Data) -> Drift:
        """How far new rows have shifted from the training rows. It needs no labels.

        Args:
            data: A file, a folder or a DataFrame like the training data.

        Returns:
            A result that prints as a table. Each of its `columns` has the `column`, its population
            stability index `psi`, and whether it has `drifted`. `predictions` says the same of the
            model's answers, with the columns that account for their shift. `outside_domain` is the
            share of the rows that the model's guarantees do not reach.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> model.drift(data).drifted, model.drift(data.assign(kg=data["kg"] + 9)).drifted
            ([], ['kg'])
        """
        from glassfold.review.validation.drift import drift

        if (profile := self._profile()) is None:
            raise GlassfoldError(
                "This model keeps no profile of its training data to compare with. Train it again, "
                "or import it again with --data."
            )
        if self._origin.profile is None:
            warn(
                "This model was saved without a profile of its training rows, so a few stand-ins "
                "were used. Only a large shift will show, until it is trained again."
            )
        with self._reading():
            return drift(self._task, self.net, profile, data)

    def compare(
        self,
        other: Model | PathLike,
        data: Data,
        *,
        within: float | None = None,
        training_data: Data | None = None,
        other_training_data: Data | None = None,
    ) -> Comparison:
        """This model beside another on the same rows: which is better, and whose answers differ.

        Args:
            other: A model of the same target, or its file.
            data: A file, a folder or a DataFrame that both can read, with its targets.
            within: How far a quantity may move and still count as the same answer. By default it
                is a tenth of the target's standard deviation.
            training_data: The data that this model was trained on, as for `evaluate`.
            other_training_data: The data that the other was trained on, if that is not the same.

        Returns:
            A comparison, which prints as a table. `metrics` has the scores of each model.
            `difference` is the other's score less this one's on the main `metric`, and `interval`
            is its paired 95% interval. `changed` is the share of the rows whose answer differs,
            `to_frame()` lists them, and `slices` says where they gather.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> same = model.compare(model, data)
            >>> same.metric, same.difference, same.interval, same.changed
            ('auc', 0.0, [0.0, 0.0], 0.0)
        """
        return self._compared(other, data, within, None, (training_data, other_training_data))

    def _compared(
        self,
        other: Model | PathLike,
        data: Data,
        within: float | None,
        paths: list[str] | None,
        training_data: tuple[Data | None, Data | None],
    ) -> Comparison:
        from glassfold.review.validation.comparison import Contender, check_alike, compare

        if not isinstance(other, Model | str | os.PathLike):
            raise GlassfoldError(f"The other is a Model or its file, not {type(other).__name__}.")
        other = other if isinstance(other, Model) else Model.load(other)
        names = paths or ["the first model", "the second model"]
        mine, theirs = map(_as_list, training_data)
        both = [
            Contender(names[0], self._task, self.net, self._origin, mine),
            Contender(names[1], other._task, other.net, other._origin, theirs or mine),
        ]
        check_alike(self._task, other._task)
        with self._reading():
            read = self._task.read(data)
        with other._reading():  # each names the columns of a file with no header in its own way
            again = read if getattr(read, "has_header", False) else other._task.read(data)
            return compare(both, data, [read, again], within)

    def _file_checksum(self) -> str:
        """Return the SHA-256 of the file that it was loaded from, or else of what `save` writes."""
        if self._file and self._file[1] and _stamp(self._file[0]) == self._file[1]:
            return fingerprint(self._file[0])
        with tempfile.TemporaryDirectory() as folder:
            self.save(path := Path(folder) / "model.gf")
            return fingerprint(path)

    def _for_storage(self) -> Model:
        """Return the model as a file or a pickle holds it: its notes quote no cell. Those of an
        older file stay as they are."""
        if self._origin.sketch is None:
            return replace(self)
        return replace(self, notes=redact_notes(self.notes, self._origin, self._task.target))

    def _profile(self) -> Profile | None:
        from glassfold.review.validation.profile import Profile

        saved = self._origin.profile
        return Profile.of_stand_ins(self._task) if saved is None else Profile.from_json(saved)

    def export(self, path: PathLike, *, whole_horizon: bool = False) -> float | None:
        """Write the model as ONNX, with its numeric preprocessing, vocabularies and labels.

        This needs the onnx package.

        Args:
            path: The file to write, such as "model.onnx".
            whole_horizon: Whether a recurrent forecast of one series gives every step, as all other
                forecasts do, and not only the first.

        Returns:
            The largest difference from the model in a trial run, if onnxruntime is installed, and
            otherwise None.

        Example:
            >>> import pandas as pd
            >>> data = pd.DataFrame({"kg": np.arange(60) / 4, "pet": ["cat"] * 30 + ["dog"] * 30})
            >>> model = gf.train(data, target="pet", epochs=1)
            >>> difference = model.export("pets.onnx")
            >>> difference is None or difference < 1e-4
            True
        """
        from glassfold.tasks.deployment import deploy

        task = self._task
        deployment = (task.horizon_deployment if whole_horizon else task.deployment)(self.net)
        return deploy(
            replace(deployment, metadata={"task": self.task, **deployment.metadata}), path
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[list[str]]:
        layout = {"trained_on": tuple(self._origin.columns), "had_header": self._origin.had_header}
        with assuming(**layout), keeping_notes() as notes:
            yield notes

    def _predict_in_parts(
        self, data: Data, reasons: int | None = None, coverage: float | None = None
    ) -> Iterator[Predictions]:
        with self._reading(), adding_up():
            if reasons is None and coverage is None:
                yield from self._task.predict_in_parts(self.net, data)
            else:
                yield from self._task.annotated(self.net, data, reasons, coverage)

    def _judged(self) -> Judged:
        from glassfold.review.guarantees.judged import Judged

        return Judged(self._task, self.net, self._origin.columns, self._origin.proxies)

    def _steps(self, step: int | None, data: Data | None, row: int | None) -> list[int]:
        return self._task.steps_asked(step, data, row)

    def _at(self, step: int, future_only: bool = False) -> Model:
        task, net = self._task.at_step(self.net, step, future_only)
        return replace(self, net=net, _task=task)

    def _other(self, other: Reviewable | PathLike | None, step: int) -> Judged | None:
        if other is None or isinstance(other, Reviewable):
            return None if other is None else other._at(step)._judged()
        if not isinstance(other, str | os.PathLike):
            raise GlassfoldError(f"agrees_with is a Model or its file, not {type(other).__name__}.")
        return replace(Model.load(other)._at(step)._judged(), name=name_of(other))

    @property
    def _swaps_words(self) -> bool:
        return self._task.swaps_words

    def _shapes(self) -> list[Shape]:
        return self._task.shapes(self.net)

    def _subject(self, data: Data) -> Subject:
        return self._task.subject(self.net, data)

    def _perturbation(self, variation: Variation | None) -> Perturbation:
        if (variation := variation or self._trained_for) is None and self._task.usual_variation():
            raise GlassfoldError(NOTHING_VARIES)
        return self._task.perturbation(variation or Variation())

    def _truths(self, data: Data) -> dict[Any, int] | None:
        try:
            examples = self._task.examples(data)
        except GlassfoldError:  # it has no labels
            return None
        return dict(zip(examples.keys.tolist(), examples.ys.tolist(), strict=True))

    def show(self, *, depth: int | None = None) -> str:
        """The model as text: what it predicts and from what, its network, and its test scores.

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
            Network
            ...
        """
        from glassfold.core.outline import outline
        from glassfold.drawing.shapes import as_text
        from glassfold.model.cleaning import describe_kept

        shapes = self._shapes()
        sections = {
            f"Target of this {self.task} model": self._task.target.describe(),
            "Inputs": aligned([*map(list, self._task.inputs())], left=2),
            "Not inputs": aligned([*map(list, self._task.left_out())], left=2),
            "Shapes": as_text(shapes) if shapes else "",
            "Network": outline(self.net, self._task.usual_depth if depth is None else depth),
            "Trained to be provable when": "\n".join(
                self._perturbation(None).description if self._trained_for else []
            ),
            "Kept from the training data": "\n".join(describe_kept(self._task, self._origin)),
            "Imported from": self._origin.imported,
            "Test": repr(self.evaluation),
            "Notes": "\n".join(self.notes),
        }
        return "\n\n".join(
            "\n".join([title, *(f"  {line}".rstrip() for line in body.split("\n"))])
            for title, body in sections.items()
            if body
        )

    def clean(self, training_data: Data | None = None) -> Model:
        """A copy of a model from an earlier release, without what gave its training rows away.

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
        from glassfold.model.cleaning import clean

        with self._reading():
            task, origin, said = clean(self._task, self._origin, training_data)
        notes = redact_notes(self.notes, origin, task.target)
        return replace(self, notes=notes + said, _task=task, _origin=origin)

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
        baselines = {_BASELINE + name: net for name, net in self._baselines.items()}
        description = {
            "task": to_json(self._task),
            "evaluation": asdict(self.evaluation),
            "history": self.history,
            "notes": self._for_storage().notes,
            "origin": asdict(self._origin),
            "trained_for": to_json(self._trained_for),
        }
        model_file.write(path, Contents({MAIN: self.net, **baselines}, description))

    @staticmethod
    def load(path: PathLike) -> Model:
        """The model in a file from `save`. No code in the file is run.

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
        model = load_either(path)
        if not isinstance(model, Model):
            raise GlassfoldError(
                f"{path} holds a bare network, with no columns or labels. Open it with gf.load."
            )
        return model

    def __repr__(self) -> str:
        return f"<Model: {self.task} task, {self._task.target.describe()}>\n{self.evaluation}"


def _as_list(data: Data | None) -> list[Data]:
    return [] if data is None else [data]


def _stamp(path: Path) -> tuple[int, int] | None:
    """Return a file's size and time of change, by which to tell that it is still the same."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def load_either(path: PathLike) -> Model | Network:
    def interpret(contents: Contents) -> Model | Network:
        net, described = contents.networks[MAIN], contents.model
        if described is None:
            return net
        saved = contents.networks.items()
        baselines = {k.removeprefix(_BASELINE): net for k, net in saved if k.startswith(_BASELINE)}
        task = from_json(described["task"])
        evaluation = Evaluation._of(described["evaluation"], task)
        history, notes, origin = described["history"], described["notes"], described["origin"]
        trained_for = from_json(described["trained_for"])
        origin = Origin.from_json(origin)
        model = Model(net, evaluation, history, notes, task, baselines, origin, trained_for)
        object.__setattr__(model, "_file", (Path(path).absolute(), _stamp(Path(path))))
        return model

    return model_file.read(path, interpret)
