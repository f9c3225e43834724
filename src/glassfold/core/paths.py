"""Paths, which name a place in a term by the keys that lead to it from the root."""

from typing import TypeAlias

Key: TypeAlias = int | str
Path: TypeAlias = tuple[Key, ...]


def spell(path: Path) -> str:
    """Format a path as the user would write it.

    >>> spell((0, "encoder", 2)), spell(("encoder", 2)), spell(())
    ('net[0].encoder[2]', 'encoder[2]', 'net')
    """
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return text[1:] if text.startswith(".") else "net" + text


def spell_within(outer: Path, place: str) -> str:
    """Put a path in front of a place that is already formatted.

    >>> spell_within((0,), "encoder[2]"), spell_within(("encoder",), "net[2]")
    ('net[0].encoder[2]', 'encoder[2]')
    """
    is_numbered = place == "net" or place.startswith("net[")
    return spell(outer) + (place.removeprefix("net") if is_numbered else f".{place}")
