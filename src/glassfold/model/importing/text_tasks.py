"""Chooses the task of an imported text model, from its head and the columns that it is given."""

from dataclasses import replace
from typing import Any, NamedTuple

from glassfold.core.term import Network
from glassfold.core.types import Array, expect_array, expect_seq
from glassfold.data.notes import note
from glassfold.data.readers.cells import name_key
from glassfold.data.schema.targets import Quantity
from glassfold.errors import GlassfoldError
from glassfold.formats.pretrained.parts import ANSWERS, TAGS, Pretrained, read_labels
from glassfold.formats.pretrained.sentences import similarity_function, stated_activation
from glassfold.formats.pretrained.settings import SIGMOID
from glassfold.layers.activations import sigmoid
from glassfold.tasks.pretrained import heads
from glassfold.tasks.pretrained.answers import Answer, AnswerTask
from glassfold.tasks.pretrained.pairs import PairTask
from glassfold.tasks.pretrained.similarity import SimilarityTask, comparing
from glassfold.tasks.pretrained.tags import Tags, TagTask
from glassfold.tasks.pretrained.text import PretrainedTextTask
from glassfold.tasks.pretrained.tokenized import TokenizedTask


class HeadOptions(NamedTuple):
    """The options of an import that say what is done with a text model's head."""

    head: bool = True
    allow_no_answer: bool = False

    def refuse_any(self) -> None:
        if self != HeadOptions():
            flag = "--allow-no-answer" if self.head else "--no-head"
            raise GlassfoldError(
                f"{flag} is for a pretrained encoder of text, such as BERT. Leave it out."
            )


class TextModel(NamedTuple):
    task: TokenizedTask
    net: Network
    source: Pretrained  # with the encoder and the head that are in use


def text_task(
    model: Pretrained, columns: list[str], target: str | None, wanted: HeadOptions
) -> TextModel:
    has_sigmoid = wanted.head and _has_sigmoid(model, is_pair=len(columns) == 2)
    if not wanted.head and model.head is not None and model.run_file:
        raise GlassfoldError("The head of an ONNX file cannot be left off. Leave out --no-head.")
    model = model if wanted.head else replace(model, head=None)
    job = None if model.head is None else model.job
    if wanted.allow_no_answer and job != ANSWERS:
        raise GlassfoldError(
            "--allow-no-answer is for a model that answers questions. Leave it out."
        )
    if job == ANSWERS:
        answer = Answer(target or "answer", bool(wanted.allow_no_answer))
        return _answering(model.for_pairs(), columns or ["question", "context"], answer)
    if job == TAGS:
        return _tagging(model, columns or ["text"], target or "tags")
    if job is None and len(columns) == 2:
        return _comparing(model, columns, target or "similarity")
    model = model.for_pairs() if len(columns) == 2 else model
    return _scoring(model, columns or ["text"], target, has_sigmoid)


def _scoring(
    model: Pretrained, columns: list[str], name: str | None, has_sigmoid: bool
) -> TextModel:
    """Import a classifier, a model of one number or an encoder."""
    checkpoint, is_pair = model.checkpoint, len(columns) == 2
    net, target = heads.with_original_head(model, name)
    if has_sigmoid:
        note(
            f"The score of {checkpoint.name} is the sigmoid of its logit, from 0 to 1, as in the "
            "CrossEncoder of sentence-transformers."
        )
        net = (net >> sigmoid).init()
    labels = map(str.lower, getattr(target, "labels", ()))
    is_for_pairs = stated_activation(checkpoint) or "entailment" in labels
    if model.head is not None and is_for_pairs and not is_pair:
        note(
            f"{checkpoint.name} was made for pairs of texts, so its answer for one text may mean "
            "nothing. Import it with two columns, as in --text query --text passage."
        )
    task: Any = PairTask if is_pair else PretrainedTextTask
    return TextModel(task.of(checkpoint, net, target, columns), net, model)


def _has_sigmoid(model: Pretrained, is_pair: bool) -> bool:
    """Tell whether a sigmoid follows the logit. By default a cross-encoder's does."""
    checkpoint, head = model.checkpoint, model.head
    gives_one = head is not None and (model.encoder >> head).init().cod == Array(1)
    if (stated := stated_activation(checkpoint)) is None:
        return is_pair and gives_one and checkpoint.config.get("problem_type") != "regression"
    setting, activation = stated
    if activation in SIGMOID and not gives_one:
        raise checkpoint.unreadable(
            f"the model's {setting} is a sigmoid, which glassfold applies only to a head that "
            "gives one number"
        )
    return activation in SIGMOID


def _comparing(model: Pretrained, columns: list[str], name: str) -> TextModel:
    function = similarity_function(model.checkpoint)
    net = comparing((model.encoder >> model.pool).init(), function)
    task = SimilarityTask.of(model.checkpoint, net, Quantity(name, 0.0, 0.0, 1.0), columns)
    return TextModel(task, net, model)


def _tagging(model: Pretrained, columns: list[str], name: str) -> TextModel:
    if len(columns) != 1:
        raise GlassfoldError(
            f"{model.checkpoint.name} tags the words of one text. Give --text once, or add "
            "--no-head to get the similarity of two texts."
        )
    net = (model.encoder >> model.head).init()  # type: ignore[operator]
    labels = read_labels(model.checkpoint.config, expect_array(expect_seq(net.cod).item).size)
    task = TagTask.of(model.checkpoint, net, Tags(name, tuple(labels)), columns)
    return TextModel(task, net, model)


def _answering(model: Pretrained, columns: list[str], answer: Answer) -> TextModel:
    if len(columns) != 2:
        raise GlassfoldError(
            f"{model.checkpoint.name} answers a question from a context, so name both columns, as "
            "in --text question --text context. To get the embedding of one text, add --no-head."
        )
    if name_key(columns[0]) == "context" or name_key(columns[1]) == "question":
        note(
            f"The column {columns[0]!r} is read as the question and {columns[1]!r} as its context. "
            "If they are the other way round, import the model again with the question first."
        )
    net = (model.encoder >> model.head).init()  # type: ignore[operator]
    return TextModel(AnswerTask.of(model.checkpoint, net, answer, columns), net, model)
