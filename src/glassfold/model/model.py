"""A network together with its schema, its preprocessing and its baselines."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, final

from glassfold.core.term import Network
from glassfold.data.conventions import assuming
from glassfold.data.notes import adding_up, keeping_notes
from glassfold.drawing.text import outline
from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, check_writable, write_atomically
from glassfold.formats import model_file
from glassfold.formats.model_file import MAIN, Contents
from glassfold.formats.pickles import pickle_by_tag
from glassfold.model.provable import NOTHING_VARIES, Provable
from glassfold.report.scores import evaluate
from glassfold.tasks.base import Task
from glassfold.tasks.deployment import deploy
from glassfold.tasks.evaluation import Evaluation, all_answers
from glassfold.tasks.origin import Origin
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.registry import from_json, to_json
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import (
    Leeway,
    Variation,
)

_BASELINE = "baseline."


@final
@dataclass(frozen=True, eq=False, repr=False)
class Model(Provable):
    """What `gf.train` gives. `net` runs from the raw numbers to the target's own units."""

    net: Network
    evaluation: Evaluation  # on the test rows
    history: list[dict[str, float]]
    notes: list[str]  # what was done to the data
    _task: Task
    _baselines: Mapping[str, Network]
    _origin: Origin
    _trained_for: Variation | None

    @property
    def task(self) -> str:
        return self._task.name

    def predict(
        self, data: Any, *, best: int | None = None, alignment: bool = False
    ) -> Predictions:
        """A prediction for each row of a file or a DataFrame. Columns are matched by name.

        A translation can also list its `best` few, and give the `alignment` of the first.
        """
        with self._reading(), adding_up():
            if best is not None or alignment:
                return self._task.alternatives(self.net, data, best, alignment)
            return self._task.predict(self.net, data)

    def evaluate(self, data: Any) -> Evaluation:
        """The scores of the network and of its baselines, on labelled data.

        The result counts the rows that were `seen` in training, and `unseen` scores the others.
        """
        with self._reading():
            task, examples = self._task, self._task.examples(data)
            answers = all_answers(task, self.net, self._baselines, examples)
            return evaluate(task, answers, examples, self._origin.has_seen(task, examples, data))

    def report(
        self,
        data: Any,
        path: PathLike,
        *,
        vary: Any = None,
        radius: float | None = None,
        within: float | None = None,
    ) -> None:
        """Write one HTML file that describes the model, and scores, explains and verifies it on
        `data`. The options are those of `verify`; by default the inputs vary a little."""
        from glassfold.report.page import page  # only this needs Matplotlib

        check_writable(path, [data if isinstance(data, str | os.PathLike) else None])
        variation = Variation.of(vary, radius) or self._trained_for or self._task.usual_variation()
        with self._reading() as notes:
            html = page(self, data, notes, variation and self._leeway(variation), within)
        write_atomically(path, html.encode())

    def export(self, path: PathLike) -> float | None:
        """Write the model as ONNX, with its numeric preprocessing, vocabularies and labels.

        Gives the largest difference from the model in a trial run, if onnxruntime is installed.
        """
        deployment = self._task.deployment(self.net)
        return deploy(
            replace(deployment, metadata={"task": self.task, **deployment.metadata}), path
        )

    @contextlib.contextmanager
    def _reading(self) -> Iterator[list[str]]:
        layout = {"trained_on": tuple(self._origin.columns), "had_header": self._origin.had_header}
        with assuming(**layout), keeping_notes() as notes:
            yield notes

    def _predict_in_parts(self, data: Any) -> Iterator[Predictions]:
        with self._reading(), adding_up():
            yield from self._task.predict_in_parts(self.net, data)

    def _subject(self, data: Any) -> Subject:
        return self._task.subject(self.net, data)

    def _leeway(self, variation: Variation | None) -> Leeway:
        if (variation := variation or self._trained_for) is None and self._task.usual_variation():
            raise GlassfoldError(NOTHING_VARIES)
        return self._task.leeway(variation or Variation())

    @property
    def _spread(self) -> float:
        return getattr(self._task.target, "scale", super()._spread)

    def _truths(self, data: Any) -> dict[Any, int] | None:
        try:
            examples = self._task.examples(data)
        except GlassfoldError:  # it has no labels
            return None
        return dict(zip(examples.keys.tolist(), examples.ys.tolist(), strict=True))

    def show(self, *, depth: int | None = None) -> str:
        """The model as text: what it predicts and from what, its network, and its test scores."""
        inputs = self._task.inputs()
        width = max(len(name) for name, _ in inputs)
        sections = {
            f"Target of this {self.task} model": self._task.target.describe(),
            "Inputs": "\n".join(f"{name:{width}}  {meaning}" for name, meaning in inputs),
            "Network": outline(self.net, depth),
            "Trained to be provable when": "\n".join(
                self._leeway(None).description if self._trained_for else []
            ),
            "Test": repr(self.evaluation),
            "Notes": "\n".join(self.notes),
        }
        return "\n\n".join(
            "\n".join([title, *(f"  {line}".rstrip() for line in body.split("\n"))])
            for title, body in sections.items()
            if body
        )

    def save(self, path: PathLike) -> None:
        """Write the model to one file. If that fails, what was at `path` is left as it was."""
        baselines = {_BASELINE + name: net for name, net in self._baselines.items()}
        description = {
            "task": to_json(self._task),
            "evaluation": asdict(self.evaluation),
            "history": self.history,
            "notes": self.notes,
            "origin": asdict(self._origin),
            "trained_for": to_json(self._trained_for),
        }
        model_file.write(path, Contents({MAIN: self.net, **baselines}, description))

    @staticmethod
    def load(path: PathLike) -> "Model":
        """The model in a file from `save`. No code in the file is run."""
        model = load_either(path)
        if not isinstance(model, Model):
            raise GlassfoldError(
                f"{path} holds a bare network, with no columns or labels. Open it with gf.load."
            )
        return model

    def __repr__(self) -> str:
        return f"<Model: {self.task} task, {self._task.target.describe()}>\n{self.evaluation}"


pickle_by_tag({"model": Model, "evaluation": Evaluation, "origin": Origin})


def load_either(path: PathLike) -> Model | Network:
    def interpret(contents: Contents) -> Model | Network:
        net, described = contents.networks[MAIN], contents.model
        if described is None:
            return net
        baselines = {
            name.removeprefix(_BASELINE): baseline
            for name, baseline in contents.networks.items()
            if name.startswith(_BASELINE)
        }
        task = from_json(described["task"])
        evaluation = Evaluation.of(described["evaluation"], task)
        history, notes, origin = described["history"], described["notes"], described["origin"]
        trained_for = from_json(described["trained_for"])
        return Model(
            net, evaluation, history, notes, task, baselines, Origin(**origin), trained_for
        )

    return model_file.read(path, interpret)
