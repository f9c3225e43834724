"""Write Matplotlib figures as SVG or PNG, in one style whatever the user's settings.

Text stays text, and is never read as a formula.
"""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from glassfold.errors import GlassfoldError
from glassfold.files import PathLike, write_atomically

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "glassfold",
    "font.sans-serif": ["DejaVu Sans", "Arial", "Helvetica"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
}


@contextlib.contextmanager
def plot_style(font_size: int) -> Iterator[None]:
    """Apply glassfold's plot style within a block. Make and write the figure inside it."""
    import matplotlib  # slow to import, and most commands draw nothing

    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser supplies the font
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE | {"font.size": font_size})
        yield


def svg_of(figure: "Figure") -> str:
    figure.savefig(file := io.StringIO(), format="svg")
    svg = re.sub(r"(?s)<metadata>.*?</metadata>", "", file.getvalue())
    return svg[svg.index("<svg") :]


def check_ending(path: PathLike) -> str:
    """Return the ending of a plot's file name, which must be .svg or .png."""
    if (ending := Path(path).suffix.lower()) not in (".svg", ".png"):
        raise GlassfoldError(
            f"A plot's file name must end in .svg or .png, but it is {Path(path).name}."
        )
    return ending


def save_figure(figure: "Figure", path: PathLike) -> None:
    """Write a figure as SVG or PNG, by the file's ending. Call this inside `plot_style`."""
    if check_ending(path) == ".svg":
        write_atomically(path, svg_of(figure).encode())
    else:
        figure.savefig(file := io.BytesIO(), format="png", dpi=130)
        write_atomically(path, file.getvalue())
