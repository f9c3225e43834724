"""Limits on the size of inputs, each far above ordinary use.

A size that a file states is checked before its memory is allocated. Any other is counted as the
file is read.
"""

from typing import final

from glassfold.errors import GlassfoldError

FILE_BYTES = 2**32  # of a file that is read whole, once it is unzipped
# Beyond GZIP_GRACE bytes, a file may unzip to at most GZIP_RATIO times its size..
GZIP_RATIO, GZIP_GRACE = 500, 2**26
LINE_CHARACTERS = 2**24
COLUMNS = 20_000
SHEET_CELLS = 50_000_000
PICTURE_PIXELS = 100_000_000
TREE_NODES = 100_000
SPLIT_LEVELS = 2**12 - 1  # of a decision tree that is read from a file
SPLIT_TABLE_ENTRIES = 2**29  # a forest's splits on sets, each times the cuts of its feature
FOREST_BYTES, FOREST_FEATURES = 2**30, 2**20  # of another library's file of trees
COMBINATIONS = 2**25  # of categories, that are tried against one of CatBoost's tables
SENTENCE_TOKENS = 1_000  # in translation, where the work grows with the square
LEAF_CONDITION_BYTES = 2**31  # to bound a forest: about 12 for each node and feature
TERM_DEPTH, TERM_NODES = 64, 1_000_000  # a tied part counts each time that it is used
ARRAY_ENTRIES = 2**26  # of any one value inside a network that is read from a file
STEPS = 1_000_000  # of an unfold that is read from a file
POSITIONS = 2**24  # of a language model: up to here, float32 counts exactly
GRAPH_NODES, GRAPH_ENTRIES = 2_000_000, 2**26  # of a network that is unrolled, to be bounded
WINDOW_ENTRIES = 2**26  # of the windows of a forecast that are proved together
ONNX_NODES = 100_000
SQL_LEAVES, SQL_TABLE_ENTRIES = 200_000, 1_000_000  # of a forest and of a pair, written as SQL
PROPERTY_DEPTH, PROPERTY_CASES, PROPERTY_TERMS = 64, 10_000, 20_000_000


@final
class DefaultTimeout(float):
    """A time limit, in seconds, that is the default and was not chosen by the user.

    The verifier may spend the whole of a user's limit on tightening a result, but stops sooner
    under a default limit.
    """


TIMEOUT = DefaultTimeout(120)  # of `verify` on a model or a file, in seconds


def check_limit(what: str, amount: int, most: int, unit: str) -> None:
    if amount > most:
        raise GlassfoldError(f"{what} has over {most:,} {unit}, which is glassfold's limit.")
