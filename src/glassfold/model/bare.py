"""Wraps a network with no columns or labels, from `gf.save` or ONNX, as a Model."""

from glassfold.core.term import Network
from glassfold.files import PathLike, is_onnx
from glassfold.formats.onnx import from_onnx_as_it_fits
from glassfold.model.model import Model, load_model_or_network
from glassfold.review.evaluation import Evaluation
from glassfold.review.origin import Origin
from glassfold.tasks.bare import BareTask


def bare_model(net: Network) -> Model:
    """Wrap a network in a Model that has no schema, no baselines and no scores."""
    task, origin = BareTask(None, net.dom), Origin("", "", {}, [], [], True)
    return Model(net, Evaluation(task.name, 0, {}, {}), [], [], task, {}, origin, None)


def open_model(path: PathLike) -> Model:
    """Open a model file, a network from `gf.save`, or an ONNX file, which may be gzipped."""
    loaded = from_onnx_as_it_fits(path) if is_onnx(path) else load_model_or_network(path)
    return loaded if isinstance(loaded, Model) else bare_model(loaded)._read_from(path)
