"""The image task for a pretrained model, which has its own resizing and normalisation."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from glassfold.core.term import Architecture, Network
from glassfold.core.types import Array
from glassfold.core.values import Numeric
from glassfold.core.wiring import Wire, graph
from glassfold.data.kinds import Data
from glassfold.data.notes import note
from glassfold.data.readers.framing import Framing
from glassfold.data.readers.images import Pictures
from glassfold.data.schema.targets import Classes
from glassfold.drawing.pictures import Pixels
from glassfold.errors import GlassfoldError
from glassfold.formats.agreement import Agreement
from glassfold.formats.pretrained import peers
from glassfold.formats.pretrained.checkpoint import Checkpoint
from glassfold.formats.pretrained.families import (
    import_picture_model,
    reads_text,
    reporting_bad_files,
)
from glassfold.formats.pretrained.parts import Pretrained
from glassfold.formats.pretrained.pictures import default_picture_input, read_picture_input
from glassfold.layers.convolution import avg_pool
from glassfold.layers.shapes import flatten
from glassfold.ndarrays import Floats
from glassfold.tasks import baselines, outputs
from glassfold.tasks.capabilities import Perturbable
from glassfold.tasks.features import FeatureValues, picture_features
from glassfold.tasks.image.sets import labels_of, read_test_pictures, split_pictures
from glassfold.tasks.options import Options
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.preprocessing import preprocessing
from glassfold.tasks.pretrained import heads
from glassfold.tasks.protocol import Examples, Setup, Trainable
from glassfold.tasks.subject import Subject
from glassfold.tasks.variation import Perturbation, Variation, around_pixels

_AT_ONCE, _COARSE_SIDE = 64, 28


def _shades(pixels: np.ndarray) -> Floats:
    return pixels / np.float32(255)


@final
@dataclass(frozen=True)
class PretrainedImageTask(Trainable, Perturbable):
    """The task of a pretrained image model, which takes height × width × channels from 0 to 1.

    Such models take large pictures, so examples hold the pixels as bytes to save memory.
    """

    name = "image"

    framing: Framing
    blank: tuple[float, ...]  # the shade that the network's normalisation takes to 0
    is_described: bool = True  # whether the checkpoint said how its pictures are prepared

    @staticmethod
    def of(checkpoint: Checkpoint) -> tuple["PretrainedImageTask", Architecture, Pretrained]:
        """Import a checkpoint: return its task (no target yet), normalising layer and model."""
        described = read_picture_input(checkpoint)
        given = described or default_picture_input(checkpoint)
        mean, deviation = (np.broadcast_to(part, given.shape[-1]) for part in given[-2:])

        def standardise(pixels: Wire) -> Wire:
            return (pixels - mean) / deviation

        task = PretrainedImageTask(None, Framing(*given[:4]), tuple(mean.tolist()), bool(described))
        return (
            task,
            preprocessing(graph(standardise)),
            import_picture_model(checkpoint, given.shape),
        )

    def check(self, start: Architecture, model: Pretrained, data: Data | None) -> Agreement:
        """Check that the imported model agrees with the original library's, on sample pictures.

        They are synthetic pictures, and those of `data` if it is given.
        """
        if not self.is_described:
            return peers.check_pictures(model, None)
        standardise, mode = start.init(model.encoder.dom), "L" if len(self.blank) == 1 else "RGB"
        sets = [peers.made_up_pictures(), *([] if data is None else [data])]
        pairs = (
            (
                picture.convert(mode),
                standardise(_shades(self._framed(pictures.rows(np.array([row])))[0])),
            )
            for pictures in map(read_test_pictures, sets)
            for row, picture in enumerate(pictures.opened())
        )
        return peers.check_pictures(model, pairs)

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        heads.check_options(options)
        target, parts = split_pictures(data, options)
        with reporting_bad_files(checkpoint := Checkpoint.at(str(options.net))):
            if reads_text(checkpoint):
                raise GlassfoldError(
                    f"{checkpoint.name} reads text, and not pictures. Give --net a pretrained "
                    "image model."
                )
            task, start, model = cls.of(checkpoint)
        if model.unknown_settings:
            task.check(start, model, None)
        # A new head learns from the pictures in whatever way they are prepared.
        if not task.is_described:
            note(
                f"{checkpoint.name} has no preprocessor_config.json, so pictures are "
                f"{task.framing.describe()} and are not normalised."
            )
        task = cls(target, task.framing, task.blank)
        train, validation, test = map(task._examples, parts)
        features = (start >> model.encoder >> model.pool).init(model.encoder.dom)

        def batches(xs: np.ndarray, ys: Numeric, size: int) -> Any:
            random = np.random.default_rng(options.seed)

            def epoch() -> Iterator[tuple[Floats, Numeric]]:
                for rows in np.split(random.permutation(len(xs)), range(size, len(xs), size)):
                    yield _shades(xs[rows]), ys[rows]

            return epoch

        given = task, features, (train, validation), options, batches
        rivals, learn = (
            task.rivals(train, validation),
            functools.partial(heads.train_new_head, *given),
        )
        return Setup(task, train, validation, test, {}, heads.FINE_TUNING, rivals, learn)

    def rivals(self, train: Examples, validation: Examples) -> dict[str, Network]:
        """Fit the baselines. The linear one reads a downsampled picture."""
        dom = Array(*self.framing.shape)
        coarse = (avg_pool(max(1, min(dom.shape[:2]) // _COARSE_SIDE)) >> flatten()).init(dom)
        fitting, choosing = (
            baselines.Design(self.answers(coarse, part), part.ys) for part in (train, validation)
        )
        linear = baselines.linear_from_designs(self.target, coarse, fitting, choosing)
        return baselines.trivial(self.target, dom, train.ys) | linear

    def examples(self, data: Data) -> Examples:
        heads.require_target(self.target)
        return self._examples(read_test_pictures(data))

    def read(self, data: Data) -> Data:
        return read_test_pictures(data)

    def unlabelled_examples(self, data: Data) -> Examples:
        pictures = read_test_pictures(data)
        return Examples(self._framed(pictures), None, pictures.names)

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return picture_features(examples.xs, white=255)

    def answers(self, net: Network, examples: Examples) -> Floats:
        parts = np.split(examples.xs, range(_AT_ONCE, len(examples.xs), _AT_ONCE))
        return outputs.check_finite(np.concatenate([net.batch(_shades(part)) for part in parts]))

    def predict(self, net: Network, data: Data) -> Predictions:
        pictures = read_test_pictures(data)
        parts = np.split(np.arange(len(pictures)), range(_AT_ONCE, len(pictures), _AT_ONCE))
        ys = [net.batch(_shades(self._framed(pictures.rows(rows)))) for rows in parts]
        names = {"file": pictures.names} if pictures.names.dtype == object else None
        return heads.predictions(self.target, np.concatenate(ys), names)

    def subject(self, net: Network, data: Data) -> Subject:
        pictures, (height, width, _) = read_test_pictures(data), (shape := self.framing.shape)
        groups = np.broadcast_to(np.arange(height * width).reshape(height, width, 1), shape)

        def pixels(rows: Any) -> Floats:
            return _shades(self._framed(pictures.rows(np.asarray(rows))))

        shade = ", ".join(f"{channel:.2g}" for channel in self.blank)
        return Subject(
            heads.outputs_to_explain(self.target, net),
            pictures.names,
            lambda rows: (pixels(rows), groups),
            lambda row: Pixels(pixels([row])[0]),
            f"a blank picture in the shade that the model takes as average ({shade})",
            np.broadcast_to(self.blank, (1, *shape)),
            lambda: Pixels(pixels(range(min(len(pictures), _AT_ONCE))).mean(0), has_values=False),
            at_once=_AT_ONCE,
        )

    def perturbation(self, variation: Variation) -> Perturbation:
        return around_pixels(variation)

    def describe_inputs(self) -> list[tuple[str, str]]:
        return [("picture", f"{self.framing.describe()}, pixels from 0 to 1")]

    @property
    def default_depth(self) -> int:
        return 1

    def _framed(self, pictures: Pictures) -> np.ndarray:
        if not self.is_described:
            raise GlassfoldError(
                "This model came without a preprocessor_config.json, so nothing says how to scale "
                "and normalise a picture for it. Save its image processor in the model's folder, "
                "and import it again."
            )
        return self.framing.of(pictures)

    def _examples(self, pictures: Pictures) -> Examples:
        target, labels = self.target, labels_of(pictures)
        encode = target.encode_allowing_indices if isinstance(target, Classes) else target.encode
        return Examples(self._framed(pictures), encode(labels), pictures.names)
