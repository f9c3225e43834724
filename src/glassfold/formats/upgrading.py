"""`gf.upgrade_pickle`, which opens the first release's pickles although their modules are gone."""

import io
import pickle
from dataclasses import replace
from typing import Any

from glassfold.core.forking import home_process
from glassfold.core.term import Network
from glassfold.errors import MALFORMED, GlassfoldError
from glassfold.files import PathLike, read_bytes
from glassfold.formats.migrations import Record, migrate
from glassfold.formats.pickled_names import FIRST_RELEASE_TAGS, look_up
from glassfold.formats.pickles import CLASSES, from_record, to_record

_FIRST_FORMAT = 1


def upgrade_pickle(path: PathLike) -> Any:
    """Load a pickle that the first release of glassfold wrote, which `pickle` itself cannot load.

    Pickle the result again, and from then on `pickle` loads it. The file at `path` is not changed.
    Loading any pickle can run code, so give this only a file that you trust.

    Args:
        path: A file that `pickle.dump` wrote. It may hold a network, a model, an architecture or a
            scikit-learn estimator, alone or inside other objects such as a Pipeline. An
            architecture needs the version of Python that pickled it. A pickle from a later
            release is loaded too, but a file from `joblib.dump` is not.

    Returns:
        The object that was pickled.

    Example:
        >>> import pathlib, pickle
        >>> path = pathlib.Path("net.pickle")
        >>> _ = path.write_bytes(pickle.dumps(gf.dense(2).init(gf.Array(4))))
        >>> net = gf.upgrade_pickle(path)
        >>> _ = path.write_bytes(pickle.dumps(net))
        >>> pickle.loads(path.read_bytes())
        <Network dense: Array(4) -> Array(2)>
    """
    content = read_bytes(path)
    home_process()  # unpickling the weights starts JAX
    try:
        return _loads(content)
    except (*MALFORMED, EOFError, ImportError, pickle.UnpicklingError) as error:
        raise GlassfoldError(
            f"Cannot load {path} as a pickle: {str(error).rstrip('.')}. It must be a whole file "
            "from pickle.dump, and the packages whose objects it holds must be installed."
        ) from error


def _loads(content: bytes) -> Any:
    return _Unpickler(io.BytesIO(content)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pickle", "_pickle") and name == "loads":
            return _loads  # an architecture is a pickle inside the pickle
        if not module.startswith("glassfold."):
            return super().find_class(module, name)
        if tag := FIRST_RELEASE_TAGS.get(f"{module}.{name}".removeprefix("glassfold.")):
            return _migrating_class(tag)
        if (target := look_up(module, name)) is None:
            raise pickle.UnpicklingError(f"this glassfold has no {module}.{name}")
        return target


def _migrating_class(tag: str) -> type:
    """Return a temporary subclass that upgrades an old pickle's fields as they are loaded.

    Each instance then changes its `__class__` to the real class for `tag`. It cannot be replaced by
    a new object, since the unpickler already refers to it.
    """
    kind = CLASSES[tag]()

    def set_state(self: object, state: Record) -> None:
        record = migrate({"is": tag, **state}, _FIRST_FORMAT)
        vars(self).update(vars(from_record(_upgrade_model(record) if tag == "model" else record)))
        object.__setattr__(self, "__class__", kind)

    return type(kind.__name__, (kind,), {"__setstate__": set_state})


def _upgrade_model(model: Record) -> Record:
    """Migrate an unpickled model's network, baselines and evaluation to today's format."""
    task = model["_task"]

    def upgrade(net: Network) -> Network:
        net = net.with_parts(*map(upgrade, net.parts.values()))
        return from_record(migrate(to_record(net, net.kind), _FIRST_FORMAT, task.name))

    return model | {
        "net": upgrade(model["net"]),
        "_baselines": {name: upgrade(net) for name, net in model["_baselines"].items()},
        "evaluation": replace(model["evaluation"], steps_ahead=task.steps_ahead),
    }
