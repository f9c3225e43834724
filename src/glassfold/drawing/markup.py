"""Helpers for HTML and SVG: templates that escape everything, colours, and number formats."""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from glassfold.errors import escape_controls
from glassfold.ndarrays import Floats

if TYPE_CHECKING:
    import jinja2

FOR, AGAINST = (217, 95, 2), (33, 113, 181)  # orange and blue, which most colour blindness spares
# Those two are only for what raises and lowers an output. Purple is for unsigned sizes and the
# model's own lines, grey for what the model is compared with, and pale grey for guide lines.
SIZE = 106, 61, 154
MODEL, OTHER, QUIET = "#{:02x}{:02x}{:02x}".format(*SIZE), "#8d979f", "#b4bcc4"


def printable(text: Any) -> Any:
    """Escape the control characters in a plain string, and leave any other value as it is."""
    if not isinstance(text, str) or isinstance(text, Markup):
        return text
    return escape_controls(text)


def figure(value: float, digits: int = 3, signed: bool = False) -> str:
    """Format a number for display, to a few significant digits.

    >>> figure(12345.6), figure(0.5, signed=True), figure(-0.00001234), figure(-0.0)
    ('12,346', '+0.5', '−1.23e-05', '0')
    """
    sign = "+" if signed and value != 0 else ""
    text = f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0:{sign}.{digits}g}"
    return re.sub("^-", "−", text)


def strengths(scores: ArrayLike) -> Floats:
    """Scale scores to lie from −1 to 1, by dividing by the largest magnitude."""
    scores = np.asarray(scores, float)
    return scores / (np.abs(scores).max(initial=0) or 1)


def tint(strength: float, most: float = 0.75, is_signed: bool = True) -> str:
    """Return the CSS colour of a score from −1 to 1, with an opacity of at most `most`."""
    red, green, blue = SIZE if not is_signed else FOR if strength > 0 else AGAINST
    return f"rgba({red},{green},{blue},{most * min(1, abs(strength)):.2f})"


@functools.cache
def environment(*packages: str) -> jinja2.Environment:
    """Return a Jinja environment with the drawing templates and those of these packages."""
    import jinja2

    loaders = [jinja2.PackageLoader(f"glassfold.{name}") for name in ("drawing", *packages)]
    templates = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        finalize=printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "tint": tint}
    return templates


def macro(name: str, *arguments: object, **options: object) -> Markup:
    """Render the Jinja macro with this name from the template pictures.html."""
    pictures = environment().get_template("pictures.html").module
    return Markup(getattr(pictures, name)(*arguments, **options))
