"""Says how a Model and its parts are pickled: by the tags of the model file."""

import copyreg
import functools
from collections.abc import Callable
from typing import Any

from glassfold.formats import pickles
from glassfold.review.evaluation import Evaluation
from glassfold.review.origin import Origin, RowSet
from glassfold.review.sketch import Sketch
from glassfold.tasks import records
from glassfold.tasks.policy import Policy, Reference
from glassfold.tasks.table import old_trees


def pickle_as_model(kind: type, for_storage: Callable[[Any], Any]) -> None:
    """Make `pickle` store a model of the class `kind`, as `for_storage` gives it."""
    pickles.pickle_by_tag({"model": kind, "evaluation": Evaluation, "origin": Origin})
    pickles.pickle_by_tag({"row_set": RowSet, "sketch": Sketch})
    pickles.pickle_by_tag({"policy": Policy, "reference": Reference})
    pickles.CLASSES.update({tag: functools.partial(records.record, tag) for tag in records.PLACES})
    pickles.UPGRADES["model"] = old_trees.upgrade_pickled
    by_tag = copyreg.dispatch_table[kind]

    def reduce(model: Any) -> Any:
        pickles.pickle_by_tag(records.imported())  # the others would load JAX, and it has none
        return by_tag(for_storage(model))

    copyreg.pickle(kind, reduce)
