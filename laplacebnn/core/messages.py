"""Wording that several error messages share."""

from collections.abc import Iterable


def abridged(items: Iterable[object]) -> str:
    """Join the items with commas. Of more than twelve, show only the first and the last six."""
    words = list(map(str, items))
    return ", ".join(words if len(words) <= 12 else [*words[:6], "...", *words[-6:]])
