"""Finding which of a category's levels a later table means, when it spells or types them in another way."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from laplacebnn.estimators.frames import Values, as_text

TRUTH_VALUES = {"true": "1", "false": "0"}
WHOLE_NUMBER = re.compile(r"\+?(-?)0*(\d+)(\.0*)?")


def _as_printed(level: str) -> str:
    """Return the level without what the eye cannot see: stray spaces, invisible marks, and how accents are stored."""
    visible = "".join(letter for letter in unicodedata.normalize("NFKC", level) if unicodedata.category(letter) != "Cf")
    return " ".join(visible.split())


def _caseless(level: str) -> str:
    return _as_printed(_as_printed(level).casefold())


def as_retyped(level: str) -> str:
    """Return the level as `as_text` spells it once a reader of files has made it a boolean or a whole number."""
    level = _caseless(level)
    whole = WHOLE_NUMBER.fullmatch(level)
    return whole[1] + whole[2] if whole else TRUTH_VALUES.get(level, level)


def _as_number(level: str) -> float | None:
    try:
        return float(as_retyped(level))
    except ValueError:
        return None


def _grouped(levels: Sequence[str], key: Callable[[str], Any]) -> dict[Any, list[str]]:
    groups = defaultdict(list)
    for level in levels:
        groups[key(level)].append(level)
    return dict(groups)


def as_levels(values: Values, known: Sequence[str]) -> list[str]:
    """Return each cell as the `known` level that it stands for, or else as it is.

    The closest spelling decides, so levels that the training table told apart stay apart.
    """
    if values.array.dtype.kind == "f":
        return _numbers_as_levels(values, known)
    text = values.text.tolist()
    unmatched = set(text).difference(known)
    meant: dict[str, str] = {}
    for key in (_as_printed, _caseless, as_retyped):
        groups = _grouped(known, key) if unmatched else {}
        meant |= {level: group[0] for level in unmatched if len(group := groups.get(key(level), [])) == 1}
        unmatched -= meant.keys()
    return [meant.get(level, level) for level in text]


def _numbers_as_levels(values: Values, known: Sequence[str]) -> list[str]:
    groups = _grouped(known, _as_number)
    numbers = values.array.tolist()
    levels = []
    for number, text in zip(numbers, as_text(numbers)):
        first, *others = groups.get(number, [text])
        if others:
            raise ValueError(
                f"Column {values.name!r} of X held text in fit, but now holds the number {text}, which may stand for "
                f"{first!r} or for {others[0]!r}. Read the column as text, as with read_csv(..., dtype=str)."
            )
        levels.append(first)
    return levels
