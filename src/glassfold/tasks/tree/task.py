"""The tree task: learn from the label of every node, and predict that of the root."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import final

import numpy as np

from glassfold.attribution.problem import NO_FEATURE
from glassfold.core.term import Network
from glassfold.core.types import Token, Tree
from glassfold.core.values import TreeValue, Value
from glassfold.core.wiring import graph
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.sources import LoadedLines
from glassfold.data.readers.trees import UNLABELLED, ParsedTree, read_trees
from glassfold.data.schema.splits import split
from glassfold.data.schema.targets import UNSEEN, Classes, classes_of, label_cells, sort_labels
from glassfold.data.schema.words import Vocabulary
from glassfold.drawing.pictures import Phrases
from glassfold.errors import GlassfoldError, counted, listed
from glassfold.layers.schemes import root, tree_fold
from glassfold.tasks import baselines, outputs
from glassfold.tasks.architectures import resolve_network
from glassfold.tasks.calibration import apply_calibration, fit_calibration
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.options import Options
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples, Setup, Task, Trainable
from glassfold.tasks.subject import Subject
from glassfold.tasks.tree.networks import RECIPE, named_networks


@final
@dataclass(frozen=True)
class TreeTask(Trainable):
    """Classifies a parse tree. The network's input is a tree with a token at each leaf."""

    name = "tree"

    target: Classes
    vocabulary: Vocabulary
    # Whether rows are told apart by their words. By their tokens, as in older files, all rare words
    # would be alike.
    identifies_by_words: bool = False

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        trees, source = _with_root_labels(data)
        needs = {"test": options.test is None, "validation": options.validation is None}
        roots = np.array([tree.labels[-1] for tree in trees])
        parts = [
            ([trees[i] for i in rows], source)
            for rows in split(len(trees), roots, options.seed, **needs)
        ]
        for position, given in [(1, options.validation), (2, options.test)]:
            parts[position] = parts[position] if given is None else _with_root_labels(given)
        training = parts[0][0]
        target = classes_of(
            "label", sort_labels(filter(None, (x for t in training for x in t.labels)))
        )
        vocabulary = Vocabulary.of(filter(None, tree.words) for tree in training)
        task = cls(target, vocabulary, identifies_by_words=True)
        head = resolve_network(options.net, named_networks(), target.outputs, cls.name)
        train, validation, test = (task._examples(*part) for part in parts)
        # Training stops by what is scored: the loss at the leaves turns upward long before.
        roots_only = [np.append(np.full(len(x) - 1, UNSEEN), x[-1]) for x in validation.training_ys]
        validation = replace(validation, training_ys=roots_only)
        dom = Tree(Token(task.vocabulary.size))
        net = head.init(dom, seed=options.seed)
        if not isinstance(net.cod, Tree):
            raise GlassfoldError(
                "The network given as --net must give a tree, with an output at each node, but "
                f"it gives {net.cod}. Use gf.tree_fold(..., every_node=True)."
            )
        bags = [([tree.values for tree in part.xs], part.ys) for part in (train, validation)]
        weights, bias = baselines.bag_of_words(target, task.vocabulary.size, *bags)
        total = tree_fold(weights, graph(lambda left, right: left + right))
        rivals = baselines.trivial(target, dom, train.ys)
        rivals["linear"] = (total >> graph(lambda total: total + bias)).init(dom)
        return Setup(task, train, validation, test, {head.name: net}, RECIPE, rivals)

    def finish_training(self, chosen: Mapping[str, Network], setup: Setup) -> tuple[Task, Network]:
        """Keep only the root's prediction, and calibrate it on the validation trees' root labels.

        Training used the label of every node, and short phrases have another mix of labels.
        """
        (net,), held = chosen.values(), setup.validation.known_to(self.target)
        net = (net >> root).init()
        if not len(held.ys):
            return self, net
        scaling = fit_calibration(self.answers(net, held), held.ys, np.ones(len(held.ys)))
        return self, apply_calibration(net, scaling)

    def examples(self, data: Data) -> Examples:
        return self._examples(*_with_root_labels(data))

    def example_identity(self, examples: Examples) -> Value:
        if not self.identifies_by_words:
            return super().example_identity(examples)
        return examples.xs, examples.context, examples.ys

    def read(self, data: Data) -> Data:
        return LoadedLines.of(data)

    def unlabelled_examples(self, data: Data) -> Examples:
        trees, _ = read_trees(data)
        return Examples([*map(self._encode, trees)], None, np.array([t.line for t in trees]))

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        leaves = (np.flatnonzero(tree.children[:, 0] < 0) for tree in examples.xs)
        return [lengths("words", leaves)]

    def predict(self, net: Network, data: Data) -> Predictions:
        trees, source = read_trees(data)
        strange = {label for tree in trees for label in tree.labels} - {"", *self.target.labels}
        if strange:
            note(
                f"{listed(sorted(strange), most=4)} in {source} are not labels of this model, but "
                "come first after an opening bracket, so were read as labels and not as words. "
                f"For a node with no label, write {UNLABELLED} there."
            )
        return outputs.predictions(self.target, net.batch([self._encode(tree) for tree in trees]))

    def subject(self, net: Network, data: Data) -> Subject:
        trees, _ = read_trees(data)

        def groups(tree: ParsedTree) -> TreeValue:
            children = np.array(tree.children, np.int32)
            is_leaf = children[:, 0] < 0
            return TreeValue(np.where(is_leaf, is_leaf.cumsum() - 1, NO_FEATURE), children)

        return Subject(
            outputs.explained(self.target, net),
            np.array([tree.line for tree in trees]),
            lambda rows: ([self._encode(trees[i]) for i in rows], [groups(trees[i]) for i in rows]),
            lambda row: Phrases(trees[row].words, trees[row].children),
            "the same tree with every word blanked out",
        )

    def deployment(self, net: Network) -> Deployment:
        return Deployment(net, {"vocabulary": [None, *self.vocabulary.words]}, self.target)

    def describe_inputs(self) -> list[tuple[str, str]]:
        return [("tree", f"words at its leaves, of which {len(self.vocabulary.words):,} are known")]

    def _encode(self, tree: ParsedTree) -> TreeValue:
        return TreeValue(self.vocabulary.encode(tree.words), np.array(tree.children, np.int32))

    def _examples(self, trees: list[ParsedTree], source: str) -> Examples:
        number = {label: i for i, label in enumerate(self.target.labels)}
        at_nodes = [np.array([number.get(label, UNSEEN) for label in t.labels]) for t in trees]
        at_roots = self.target.encode(label_cells([tree.labels[-1] for tree in trees], source))
        lines = np.array([tree.line for tree in trees])
        texts = [" ".join(tree.words) for tree in trees]
        return Examples([self._encode(tree) for tree in trees], at_roots, lines, at_nodes, texts)


def _with_root_labels(data: Data) -> tuple[list[ParsedTree], str]:
    trees, source = read_trees(data)
    bare = [tree.line for tree in trees if not tree.labels[-1]]
    if len(bare) == len(trees):
        raise GlassfoldError(f"No tree in {source} has a label at its root.")
    if bare:
        note(
            f"Left out {counted(len(bare), 'tree')} of {source} with no root label, "
            f"as on line {bare[0]}."
        )
    return [tree for tree in trees if tree.labels[-1]], source
