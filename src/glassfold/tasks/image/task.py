"""The image task: classify pictures."""

from dataclasses import dataclass, replace
from typing import final

import numpy as np

from glassfold.core.term import Network
from glassfold.core.types import Array
from glassfold.core.wiring import Wire, graph
from glassfold.data.kinds import Data
from glassfold.data.readers.images import Pictures, Shape
from glassfold.drawing.pictures import Pixels
from glassfold.layers.convolution import lenet5
from glassfold.layers.shapes import flatten
from glassfold.tasks import baselines, outputs
from glassfold.tasks.architectures import resolve_network
from glassfold.tasks.capabilities import Perturbable
from glassfold.tasks.features import FeatureValues, picture_features
from glassfold.tasks.image.networks import PROOF_RECIPE, RECIPE, cnn, mlp, strided
from glassfold.tasks.image.sets import labels_of, read_test_pictures, split_pictures
from glassfold.tasks.options import Options
from glassfold.tasks.predictions import Predictions
from glassfold.tasks.preprocessing import moments, preprocessing
from glassfold.tasks.protocol import Examples, Setup, Trainable
from glassfold.tasks.subject import Subject, made_once
from glassfold.tasks.variation import USUAL_SHARE, Perturbation, Variation, around_pixels


@final
@dataclass(frozen=True)
class ImageTask(Trainable, Perturbable):
    """Classifies pictures. The network takes height × width × channels, with pixels from 0 to 1."""

    name = "image"

    shape: Shape
    blank: tuple[float, ...] = ()  # each channel's median in training

    @classmethod
    def set_up(cls, data: Data, options: Options) -> Setup:
        target, parts = split_pictures(data, options)
        task = cls(target, parts[0].usual_shape())
        named = {"cnn": lambda n: cnn(n, min(task.shape[:2])), "mlp": mlp, "lenet5": lenet5}
        for_proof = {"strided": lambda n: strided(n, min(task.shape[:2]))}
        named = for_proof | named if options.is_for_proof else named | for_proof
        head = resolve_network(options.net, named, target.outputs, cls.name)
        train, validation, test = map(task._examples, parts)
        # By channel and not by pixel: a pixel may be blank in every training picture.
        sample = train.xs[:: 1 + len(train.xs) // 5000]
        mean, spread = moments(sample, axis=(0, 1, 2))
        task = replace(task, blank=tuple(np.median(sample, axis=(0, 1, 2)).tolist()))

        def standardise(pixels: Wire) -> Wire:
            return (pixels - mean) / spread

        dom = Array(*task.shape)
        net = (preprocessing(graph(standardise)) >> head).init(dom, seed=options.seed)
        rivals = baselines.trivial(target, dom, train.ys)
        rivals |= baselines.linear(target, flatten().init(dom), train, validation)
        recipe = PROOF_RECIPE if options.is_for_proof else RECIPE
        return Setup(task, train, validation, test, {head.name: net}, recipe, rivals)

    def examples(self, data: Data) -> Examples:
        return self._examples(read_test_pictures(data))

    def read(self, data: Data) -> Data:
        pictures = read_test_pictures(data)
        return replace(pictures, content=pictures.pixels(self.shape))

    def unlabelled_examples(self, data: Data) -> Examples:
        pictures = read_test_pictures(data)
        return Examples(pictures.pixels(self.shape), None, pictures.names)

    def features(self, examples: Examples, data: Data) -> list[FeatureValues]:
        return picture_features(examples.xs)

    def predict(self, net: Network, data: Data) -> Predictions:
        pictures = read_test_pictures(data)
        names = {"file": pictures.names} if pictures.names.dtype == object else None
        return outputs.predictions(self.target, net.batch(pictures.pixels(self.shape)), names)

    def subject(self, net: Network, data: Data) -> Subject:
        pictures, (height, width, _) = read_test_pictures(data), self.shape
        pixels = made_once(lambda rows: pictures.rows(np.array(rows)).pixels(self.shape))
        groups = np.broadcast_to(np.arange(height * width).reshape(height, width, 1), self.shape)
        shade = ", ".join(f"{channel:.2g}" for channel in self.blank)
        return Subject(
            outputs.explained(self.target, net),
            pictures.names,
            lambda rows: (np.stack(pixels(rows)), groups),
            lambda row: Pixels(pixels([row])[0]),
            f"a blank picture in the median shade of the training pictures ({shade})",
            np.broadcast_to(self.blank, (1, *self.shape)),
            lambda: Pixels(np.mean(pixels(range(len(pictures))), axis=0), has_values=False),
        )

    def perturbation(self, variation: Variation) -> Perturbation:
        return around_pixels(variation)

    def default_variation(self) -> Variation | None:
        return Variation(radius=USUAL_SHARE)

    def describe_inputs(self) -> list[tuple[str, str]]:
        height, width, channels = self.shape
        colour = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
        return [("picture", f"{height} × {width}, {colour}, pixels from 0 to 1")]

    def _examples(self, pictures: Pictures) -> Examples:
        return Examples(
            pictures.pixels(self.shape), self.target.encode(labels_of(pictures)), pictures.names
        )
