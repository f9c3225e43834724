"""The translation task: from one sequence of words or characters to another."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from glassfold.attribution.problem import NO_FEATURE
from glassfold.core.term import Network
from glassfold.core.types import Seq, Token, Type
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.pairs import SentencePair, read_pairs, read_sources
from glassfold.data.readers.sources import LoadedLines
from glassfold.data.schema.languages import Language, split_pairs
from glassfold.data.schema.words import UNKNOWN
from glassfold.decoding.decode import Decoding, Sentence, decode
from glassfold.decoding.parts import alignment, has_alignment, parts_of, token_scores
from glassfold.drawing.pictures import Translation
from glassfold.errors import GlassfoldError, counted, whole_number
from glassfold.layers.encoder_decoder import END
from glassfold.ndarrays import Ints
from glassfold.tasks.architectures import resolve_term
from glassfold.tasks.capabilities import RanksTranslations
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.features import FeatureValues, lengths
from glassfold.tasks.options import Options
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.protocol import Examples, Setup, Trainable
from glassfold.tasks.subject import Outputs, Subject, made_once
from glassfold.tasks.translation.metrics import count_errors, translation_metrics
from glassfold.tasks.translation.networks import LINEAR_RECIPE, linear, named_networks, recipe_for
from glassfold.training.fit import fit

BEAM = 5
MOST_SOURCE_WORDS, MOST_TARGET_WORDS = 12_000, 8_000
UNKNOWN_MARK, END_MARK = "<unk>", "<end>"


@final
@dataclass(frozen=True)
class TranslationTask(Trainable, RanksTranslations):
    """Translates with an encoder–decoder network.

    An output token is 0 for the end, and otherwise 1 more than its index in the target vocabulary.
    """

    name = "translation"

    target: Language
    source: Language
    longest_source: int
    stretch: float  # the 99th percentile of target tokens for each source token

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        units = options.source_tokens or "word", options.target_tokens or "word"
        parts = split_pairs(data, options.validation, options.test, units[0], options.seed)
        sources, targets, _ = zip(*parts[0], strict=True)
        source = Language.of(sources, units[0], True, MOST_SOURCE_WORDS)
        target = Language.of(targets, units[1], False, MOST_TARGET_WORDS)
        if not target.vocabulary.words:
            raise GlassfoldError(
                "No token of the translations is in three training pairs or more, and for privacy "
                "a model keeps no rarer one. Give more pairs, or use --target-tokens char."
            )
        lengths = np.array([[len(source.pieces(s)), len(target.pieces(t))] for s, t, _ in parts[0]])
        if units[0] == "word" and lengths[:, 0].max() == 1:
            note("Every source is one word. To learn from its spelling, use --source-tokens char.")
        stretch = float(np.quantile(lengths[:, 1] / lengths[:, 0], 0.99))
        task = cls(target, source, int(lengths[:, 0].max()), stretch)
        dom: Type = Seq(Token(source.vocabulary.size)), Seq(Token(target.vocabulary.size + 1))
        term = resolve_term(
            options.net, named_networks(len(sources)), target.vocabulary.size + 1, cls.name
        )
        net = term.init(dom, seed=options.seed)
        parts_of(net)  # refuses a network that cannot be decoded
        train, validation, test = map(task._examples, parts)
        schedule = LINEAR_RECIPE.arguments(len(train.ys), None)
        schedule |= {"seed": options.seed, "progress": options.progress}
        rival = fit(linear().init(dom), train.xs, train.training_ys, **schedule).net
        recipe = recipe_for(net, len(train.ys), int(lengths[:, 1].sum()))
        return Setup(task, train, validation, test, {net.label: net}, recipe, {"linear": rival})

    def examples(self, data: Data) -> Examples:
        return self._examples(read_pairs(data)[0])

    def read(self, data: Data) -> Data:
        return LoadedLines.of(data)

    def unlabelled_examples(self, data: Data) -> Examples:
        sources, _ = read_sources(data)
        return Examples((self._encode(sources), None), None, np.arange(len(sources)) + 1)

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return [lengths("tokens", examples.xs[0])]

    def answers(self, net: Network, examples: Examples) -> pd.DataFrame:
        sources = list(dict.fromkeys(examples.context))
        best = [decoding.best for decoding in self._decode(net, sources, BEAM)]
        written = dict(zip(sources, self._written(net, sources, best), strict=True))
        return count_errors(
            self.target, [written[source] for source in examples.context], examples.ys
        )

    def other_baseline_answers(self, examples: Examples) -> dict[str, Any]:
        return {"copy": count_errors(self.target, examples.context, examples.ys)}

    def score(
        self, answers: pd.DataFrame, ys: list[str], main_only: bool = False, weights: object = None
    ) -> dict[str, float]:
        return translation_metrics(answers)

    def outcomes(self, answers: pd.DataFrame, examples: Examples) -> Outcomes:
        edits = answers["edits"].to_numpy()
        return Outcomes(
            list(answers["text"]), examples.ys, edits / answers["tokens"].to_numpy(), edits > 0
        )

    def subject(self, net: Network, data: Data) -> Subject:
        """Prepare to explain each token of the model's translations, given the earlier tokens."""
        sources, _ = read_sources(data)

        @made_once
        def translated(rows: list[int]) -> list[Sentence]:
            return [each.best for each in self._decode(net, [sources[row] for row in rows], BEAM)]

        def inputs(rows: Ints) -> tuple[Any, Any]:
            xs = self._encode([sources[row] for row in rows])
            ys = [np.array([*s.tokens, *[END] * s.finished], np.int32) for s in translated(rows)]
            groups = [np.arange(len(x)) for x in xs], [np.full(len(y), NO_FEATURE) for y in ys]
            return (xs, ys), list(zip(*groups, strict=True))

        def picture(row: int) -> Translation:
            (sentence,) = translated([row])
            target = self.target.bare(self._spelt(sentence)) + [END_MARK] * sentence.finished
            return Translation(self.source.shown(sources[row]), target)

        return Subject(
            Outputs(token_scores(net), ["the log-probability of the translation"], default=0),
            np.arange(1, len(sources) + 1),
            inputs,
            picture,
            "the same source with every token blanked out",
            unusable=lambda row: None if sources[row] else "its source is empty",
        )

    def predict(self, net: Network, data: Data) -> Predictions:
        return self.predict_n_best(net, data, None, False)

    def predict_n_best(
        self, net: Network, data: Data, best: int | None, align: bool
    ) -> Predictions:
        sources, name = read_sources(data)
        count = 1 if best is None else whole_number("best", best)
        aligner = alignment(net) if align else None
        self._note_strange(sources, name)
        decodings = self._decode(net, sources, max(BEAM, count))
        listed = [
            (row, s) for row, decoding in enumerate(decodings) for s in decoding.sentences[:count]
        ]
        texts = iter(
            self._written(net, [sources[row] for row, _ in listed], [s for _, s in listed])
        )
        ranked = [
            [
                {"text": next(texts), "probability": s.probability, "finished": s.finished}
                for s in decoding.sentences[:count]
            ]
            for decoding in decodings
        ]
        if cut := [line for line, options in enumerate(ranked, 1) if not options[0]["finished"]]:
            note(
                f"{counted(len(cut), 'translation')} reached the step limit (the longest output "
                f"allowed) and may be cut short, as on line {cut[0]}."
            )
        details: dict[str, Any] = {
            "probabilities": [options[0]["probability"] for options in ranked],
            "finished": [options[0]["finished"] for options in ranked],
            "optimal": [decoding.is_optimal for decoding in decodings],
            "dropped": [decoding.dropped for decoding in decodings],
        }
        after = {"probability": details["probabilities"]}
        for rank in range(1, count):
            for key, title in [("text", "prediction"), ("probability", "probability")]:
                column = [options[rank][key] if rank < len(options) else None for options in ranked]
                after[f"{title} {rank + 1}"] = column
        if best is not None:
            details["best"] = ranked
        if aligner is not None:
            details["alignments"] = self._alignments(aligner, sources, [d.best for d in decodings])
            after["alignment"] = [_links(one["weights"]) for one in details["alignments"]]
        return Predictions(
            [options[0]["text"] for options in ranked], details, {"source": sources}, after
        )

    def deployment(self, net: Network) -> Deployment:
        metadata = {
            "source_tokens": self.source.unit,
            "by_cluster": self.source.by_cluster,
            "source_vocabulary": [None, *self.source.vocabulary.words],
            "target_vocabulary": ["", None, *self.target.vocabulary.words],
        }
        return Deployment(net, metadata, greedy=self._limit(self.longest_source))

    def describe_inputs(self) -> list[tuple[str, str]]:
        return [("source", self.source.describe())]

    def _examples(self, pairs: list[SentencePair]) -> Examples:
        sources, targets = [pair.source for pair in pairs], [pair.target for pair in pairs]
        encode = self.target.vocabulary.encode
        outputs = [np.append(encode(self.target.pieces(text)) + 1, END) for text in targets]
        lines = np.array([pair.line for pair in pairs])
        return Examples((self._encode(sources), outputs), targets, lines, outputs, sources)

    def _encode(self, sources: list[str]) -> list[NDArray[np.int32]]:
        return [self.source.vocabulary.encode(self.source.pieces(text)) for text in sources]

    def _decode(self, net: Network, sources: list[str], width: int) -> list[Decoding]:
        """Decode each source. An empty one gives nothing, since the network never saw one."""
        encoded = [tokens for tokens in self._encode(sources) if len(tokens)]
        limits = [self._limit(len(tokens)) for tokens in encoded]
        decodings = iter(decode(net, encoded, steps=limits, width=width))
        nothing = Decoding([Sentence((), True, 0.0)], 0.0, True)
        return [next(decodings) if source else nothing for source in sources]

    def _limit(self, source_length: int) -> int:
        return math.ceil(self.stretch * source_length) + 10

    def _spelt(self, sentence: Sentence) -> list[str]:
        unknown = " " * (self.target.unit == "word") + UNKNOWN_MARK
        words = self.target.vocabulary.words
        return [unknown if token - 1 == UNKNOWN else words[token - 2] for token in sentence.tokens]

    def _written(self, net: Network, sources: list[str], sentences: list[Sentence]) -> list[str]:
        """Return the decoded sentences as text.

        Where possible, an unknown word is replaced by the source word that it attends to most.
        """
        spelt = [self._spelt(sentence) for sentence in sentences]
        rows = [row for row, sentence in enumerate(sentences) if UNKNOWN + 1 in sentence.tokens]
        if rows and has_alignment(net) and self.source.unit == self.target.unit == "word":
            picked = [sources[row] for row in rows], [sentences[row] for row in rows]
            for row, attended in zip(rows, self._alignments(alignment(net), *picked), strict=True):
                for i in np.flatnonzero(np.array(sentences[row].tokens) == UNKNOWN + 1):
                    spelt[row][i] = " " + attended["source"][np.argmax(attended["weights"][i])]
        return ["".join(words).strip() for words in spelt]

    def _alignments(
        self, aligner: Network, sources: list[str], sentences: list[Sentence]
    ) -> list[dict[str, Any]]:
        targets = [np.array(sentence.tokens, np.int32) for sentence in sentences]
        weights = aligner.batch((self._encode(sources), targets), batch_size=64)
        return [
            {
                "source": self.source.shown(source),
                "target": self.target.bare(self._spelt(sentence)),
                "weights": np.asarray(matrix).astype(float).round(4).tolist(),
            }
            for source, sentence, matrix in zip(sources, sentences, weights, strict=True)
        ]

    def _note_strange(self, sources: list[str], name: str) -> None:
        encoded = self._encode(sources)
        oddities: dict[str, Callable[[Any], Any]] = {
            "with an empty source, which gives an empty translation": lambda x: not len(x),
            "with a token not known from training": lambda x: UNKNOWN in x,
            f"longer than any in training ({self.longest_source} tokens), so not to be trusted": (
                lambda x: len(x) > self.longest_source
            ),
        }
        for what, holds in oddities.items():
            if lines := [line for line, tokens in enumerate(encoded, 1) if holds(tokens)]:
                note(f"{name} has {counted(len(lines), 'line')} {what}, as on line {lines[0]}.")


def _links(weights: list[list[float]]) -> str:
    """Format a word alignment, such as "0-0 2-1", from a matrix of attention weights.

    In "2-1", output token 1 attends most to source token 2. Positions count from 0.
    """
    return " ".join(f"{np.argmax(row)}-{i}" for i, row in enumerate(weights))
