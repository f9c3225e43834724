"""Reads an image task's training, validation and test pictures."""

from glassfold.data.kinds import Data
from glassfold.data.readers.cells import Cells
from glassfold.data.readers.images import Pictures, read_pictures
from glassfold.data.schema.splits import split
from glassfold.data.schema.targets import Classes, classes_of, label_cells, sort_labels
from glassfold.errors import GlassfoldError
from glassfold.tasks.options import Options


def split_pictures(data: Data, options: Options) -> tuple[Classes, list[Pictures]]:
    """Return the classes, and the training, validation and test pictures."""
    pictures, folder_test = read_pictures(data)
    tested = folder_test if options.test is None else read_test_pictures(options.test)
    labels = labels_of(pictures)
    target = classes_of("label", sort_labels(labels.texts()))
    needs = {"test": tested is None, "validation": options.validation is None}
    rows = split(len(pictures), target.encode(labels), options.seed, **needs)
    train, validation, test = map(pictures.rows, rows)
    validation = (
        validation if options.validation is None else read_test_pictures(options.validation)
    )
    return target, [train, validation, tested or test]


def read_test_pictures(data: Data) -> Pictures:
    """Read pictures to be scored: a folder's test set if it has one, or else all of them."""
    pictures, test = read_pictures(data)
    return test or pictures


def labels_of(pictures: Pictures) -> Cells:
    if pictures.labels is None:
        raise GlassfoldError(
            f"The pictures in {pictures.source} have no labels. Put them in a folder for each "
            "class, or put an IDX file of labels beside that of the images."
        )
    loose = pictures.names[pictures.labels == ""] if pictures.labels.dtype == object else []
    if len(loose):
        raise GlassfoldError(
            f"{loose[0]} in {pictures.source} is in no class's folder, so it has no label. Move "
            "it into the folder of its class."
        )
    return label_cells(pictures.labels, pictures.source)
