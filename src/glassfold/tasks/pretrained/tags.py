"""Tags each word of a text, and groups the words into entities.

A word takes the tag of its first token, as under the aggregation "first" of transformers.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd

from glassfold.core.term import Network
from glassfold.data.kinds import Data
from glassfold.data.readers.tables import Table, read_parts
from glassfold.data.schema.templates import windows
from glassfold.data.schema.word_spans import NO_WORD, WordSpans
from glassfold.drawing.pictures import Passage, Passages
from glassfold.errors import GlassfoldError, counted, listed, unknown
from glassfold.ndarrays import Floats, Ints
from glassfold.tasks import outputs
from glassfold.tasks.deployment import Deployment
from glassfold.tasks.outputs import Outcomes
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.pretrained.metrics import OUTSIDE, count_tags, entities_in, tag_metrics
from glassfold.tasks.pretrained.readouts import Readout, log_odds_weights, quoted, readout_subject
from glassfold.tasks.pretrained.tokenized import TokenizedTask, tally_rows
from glassfold.tasks.protocol import Examples
from glassfold.tasks.subject import Subject, made_once

_TAG = re.compile(r"""[^\s,\[\]'"]+""")  # among spaces, or in a list as Python or JSON writes it
_MOST_NAMED = 5  # entities, in a sentence


@final
@dataclass(frozen=True)
class Tags:
    """The target of a model that tags words."""

    name: str
    labels: tuple[str, ...]

    def describe(self) -> str:
        return f"{self.name}: for each word, one of {listed(self.labels, most=10)}"

    def spelt(self, tag: str) -> str | None:
        """Return a tag as the model spells it, or None if it has no such tag."""
        alike = (label for label in self.labels if label.casefold() == tag.casefold())
        return tag if tag in self.labels else next(alike, None)


class Tagged(NamedTuple):
    """A text with the tag of each word."""

    found: WordSpans
    windows: list[slice]  # of its tokens
    firsts: Ints  # each word's first token
    homes: Ints  # the window in which each word is tagged
    tags: list[str]
    chances: Floats  # of those tags

    def words(self) -> list[dict[str, Any]]:
        chances = outputs.shortest_decimals(self.chances)
        each = zip(self.found.words, self.tags, self.found.spans, chances, strict=True)
        return [
            {"text": text, "tag": tag, "start": start, "end": end, "probability": chance}
            for text, tag, (start, end), chance in each
        ]

    def entities(self) -> list[dict[str, Any]]:
        return [
            {"text": self.found.text[start:end], "type": type_, "start": start, "end": end}
            | {"probability": outputs.shortest_decimals(self.chances[words].mean(keepdims=True))[0]}
            for words, type_ in entities_in(self.tags)
            for start, end in [self.found.extent(words)]
        ]

    def spaced_tags(self) -> list[str]:
        """Return a tag for each run of characters between spaces: the first that is not O."""
        runs = [match.start() for match in re.finditer(r"\S+", self.found.text)]
        tags = [OUTSIDE] * len(runs)
        places = np.searchsorted(runs, [start for start, _ in self.found.spans], "right") - 1
        for place, tag in zip(places, self.tags, strict=True):
            tags[place] = tag if tags[place] == OUTSIDE else tags[place]
        return tags


@final
@dataclass(frozen=True)
class TagTask(TokenizedTask):
    """Finds entities in a text. The network gives each token a logit for each tag.

    A text that is too long is read in overlapping windows.
    """

    target: Tags

    def predict_in_parts(self, net: Network, data: Data) -> Iterator[Predictions]:
        for table in read_parts(self._as_table(data)):
            rows = self._tagged(net, *self._texts(table))
            entities = [row.entities() for row in rows]
            as_text = [
                "; ".join("{text} ({type}, {start}:{end})".format(**one) for one in each)
                for each in entities
            ]
            columns = {"prediction": as_text, "tags": [" ".join(r.spaced_tags()) for r in rows]}
            yield Predictions(entities, {"words": [row.words() for row in rows]}, {}, columns)

    def _tagged(self, net: Network, texts: Sequence[str]) -> list[Tagged]:
        template, rows = self.pieces.template, [*map(self.pieces.own_words, texts)]
        parts = [windows(len(row.tokens), self.pieces.room, self.pieces.longest) for row in rows]
        xs = [template.fill(r.tokens[w]) for r, own in zip(rows, parts, strict=True) for w in own]
        logits = (y[template.slots[0] :] for y in net.batch(xs))
        pairs = zip(rows, parts, strict=True)
        return [self._decide(row, own, [next(logits) for _ in own]) for row, own in pairs]

    def _decide(self, found: WordSpans, parts: list[slice], logits: list[Floats]) -> Tagged:
        """Tag each word in the window whose middle is nearest, where it has the most context."""
        numbers, firsts = np.unique(found.owners, return_index=True)
        firsts, starts = firsts[numbers != NO_WORD], np.array([part.start for part in parts])
        borders = (starts[1:] + [part.stop for part in parts[:-1]]) // 2
        homes = np.searchsorted(borders, firsts, "right")
        own = [
            logits[home][first - starts[home]] for home, first in zip(homes, firsts, strict=True)
        ]
        chances = outputs.probabilities(np.array(own)) if own else np.zeros((0, 1))
        tags = [self.target.labels[number] for number in chances.argmax(1)]
        return Tagged(found, parts, firsts, homes, tags, chances.max(1))

    def subject(self, net: Network, data: Data, output: str | None = None) -> Subject:
        """Prepare to explain the tags of a row's entities, or of the words that `output` names."""
        table = self.read(data)
        (texts,) = self._texts(table)
        tagged = made_once(lambda rows: self._tagged(net, [texts[row] for row in rows]))
        readouts = made_once(lambda rows: (self._readout(row, output) for row in tagged(rows)))

        def unusable(row: int) -> str | None:
            if not self.pieces.own_words(texts[row]).spans:
                return "its text has no words"
            if output is None or self._chosen(tagged([row])[0], output):
                return None
            entities = [entity["text"] for entity in tagged([row])[0].entities()]
            has = f". Its entities are {listed(entities, most=_MOST_NAMED)}" * bool(entities)
            return f"it has no words, offsets or type of entity {quoted(output)}{has}"

        of = "each row's entities" if output is None else quoted(output)
        meaning, baseline = f"the log-odds of the tags of {of}", "the same text with every word"
        subject = readout_subject(net, table, readouts, meaning, f"{baseline} blanked out")
        return replace(subject, unusable=unusable, choose=lambda x: self.subject(net, table, x))

    def _chosen(self, row: Tagged, output: str | None) -> list[tuple[range, list[str]]]:
        """Return the runs of words that are explained, each with its tags."""
        entities, tag = entities_in(row.tags), None
        if output is None:
            runs = [words for words, _ in entities] or [range(len(row.tags))]
        else:
            if not row.found.find(output) and "=" in output:
                output, _, tag = output.rpartition("=")
            places = row.found.find(output)
            places = [words for words, _ in entities if words in places] or places
            typed = [words for words, type_ in entities if type_.casefold() == output.casefold()]
            runs = places[:1] or typed
        return [
            (run, row.tags[run.start : run.stop] if tag is None else self._tags_for(tag, len(run)))
            for run in runs
        ]

    def _tags_for(self, wanted: str, count: int) -> list[str]:
        """Return the tags that make so many words one entity, given a tag or an entity's type."""
        spelt, wanted = self.target.spelt, wanted.strip()
        if tag := spelt(wanted):
            return [tag] * count
        if not (inside := spelt(f"I-{wanted}") or spelt(f"B-{wanted}")):
            raise unknown("tag", wanted, self.target.labels)
        first, last, lone = (
            next(filter(None, (spelt(f"{prefix}-{wanted}") for prefix in prefixes)), inside)
            for prefixes in ("B", "EL", "SUB")
        )
        return [lone] if count == 1 else [first, *[inside] * (count - 2), last]

    def _readout(self, row: Tagged, output: str | None) -> Readout:
        """Return the mean log-odds of the chosen words' tags, in the window of the first."""
        chosen, template, labels = (
            self._chosen(row, output),
            self.pieces.template,
            self.target.labels,
        )
        window = row.windows[row.homes[chosen[0][0].start]]
        seen = row.found.within(window)
        x = template.fill(seen.tokens)
        weights, marked, names = np.zeros((len(x), len(labels))), set(), []
        for run, tags in chosen:
            if not (count := int(np.sum(row.firsts[run] < window.stop))):
                break
            for first, tag in zip(row.firsts[run][:count] - window.start, tags, strict=False):
                weights[template.slots[0] + first] = log_odds_weights(
                    labels.index(tag), len(labels)
                )
                marked.add(int(seen.owners[first]))
            text, (start, end) = row.found.quote(run[:count]), row.found.extent(run[:count])
            names.append(f"{quoted(text)} ({start}:{end}) being {' '.join(dict.fromkeys(tags))}")
        more = len(names) - _MOST_NAMED
        named = ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)
        where = ", in the window {}:{}".format(*seen.extent(range(len(seen.spans))))
        meaning = f"the {'mean ' * (len(marked) > 1)}log-odds of {named}"
        meaning += where * (len(row.windows) > 1)
        picture = Passages([Passage(self.column, seen.text, seen.spans, marked)])
        return Readout(x, template.owners(seen), weights / len(marked), picture, meaning)

    def examples(self, data: Data) -> Examples:
        (table := self.read(data)).require([self.target.name])
        cells = table.column(self.target.name).texts()
        if not len(labelled := np.flatnonzero([bool(_TAG.search(cell)) for cell in cells])):
            raise GlassfoldError(
                f"The target {self.target.name!r} is missing in every row of {table.source}."
            )
        tally_rows(table, len(table) - len(labelled), "row", "with no tags, which cannot be scored")
        table = table.rows(labelled)
        (texts,), rows = self._texts(table), table.index.to_numpy()
        ys = [*map(self._true_tags, rows, texts, cells[labelled])]
        return Examples(self._encode(table), ys, rows, context=texts)

    def _true_tags(self, row: int, text: str, cell: str) -> str:
        given = cell.split() if all(map(self.target.spelt, cell.split())) else _TAG.findall(cell)
        for tag in given:
            if not self.target.spelt(tag):
                raise GlassfoldError(
                    f"Row {row} has the tag {quoted(tag)}, which the model does not know. Its tags "
                    f"are {listed(self.target.labels, most=20)}."
                )
        if len(given) != len(text.split()):
            raise GlassfoldError(
                f"Row {row} has {counted(len(given), 'tag')} for "
                f"{counted(len(text.split()), 'word')}. Give one tag for each run of characters "
                'between spaces, as in "B-PER I-PER O".'
            )
        return " ".join(str(self.target.spelt(tag)) for tag in given)

    def answers(self, net: Network, examples: Examples) -> pd.DataFrame:
        guesses = [row.spaced_tags() for row in self._tagged(net, examples.context)]
        return count_tags(guesses, [tags.split() for tags in examples.ys])

    def other_baseline_answers(self, examples: Examples) -> dict[str, Any]:
        truths = [tags.split() for tags in examples.ys]
        return {"no_entity": count_tags([[OUTSIDE] * len(tags) for tags in truths], truths)}

    def score(
        self, answers: pd.DataFrame, ys: Any, main_only: bool = False, weights: object = None
    ) -> dict[str, float]:
        return tag_metrics(answers)

    def outcomes(self, answers: pd.DataFrame, examples: Examples) -> Outcomes:
        wrong = (answers["words"] - answers["right"]).to_numpy()
        return Outcomes(list(answers["text"]), examples.ys, wrong * 1.0, wrong > 0)

    def deployment(self, net: Network) -> Deployment:
        usual = super().deployment(net)
        return replace(usual, metadata={**usual.metadata, "tags": self.target.labels})

    def describe_inputs(self) -> list[tuple[str, str]]:
        return [(self.column, f"text, read in windows of up to {self.pieces.longest:,} tokens")]

    @property
    def _advice_on_lists(self) -> str:
        return "Join its words with spaces."

    def _encode(self, table: Table) -> list[Ints]:
        return [np.array(tokens) for tokens in self.pieces.leading_tokens(*self._texts(table))]
