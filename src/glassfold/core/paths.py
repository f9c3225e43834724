"""Paths, which identify a part of a network by the indices and names that lead to it."""

from typing import TypeAlias

Key: TypeAlias = int | str
Path: TypeAlias = tuple[Key, ...]
PATCH = "patch"  # the name of the layers that `gf.patch` inserts


def spell(path: Path) -> str:
    """Format the path to a part of a network as the user would write it.

    >>> spell((0, "encoder", 2)), spell(("encoder", 2)), spell(())
    ('net[0].encoder[2]', 'encoder[2]', 'net')
    """
    text = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return text[1:] if text.startswith(".") else "net" + text


def spell_within(outer: Path, place: str) -> str:
    """Prefix the formatted path of a layer with the path of the subnetwork that holds it.

    >>> spell_within((0,), "encoder[2]"), spell_within(("encoder",), "net[2]")
    ('net[0].encoder[2]', 'encoder[2]')
    """
    is_numbered = place == "net" or place.startswith("net[")
    return spell(outer) + (place.removeprefix("net") if is_numbered else f".{place}")
