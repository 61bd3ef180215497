"""Warnings, and the checks on options and sizes that run before any work."""

import contextlib
import inspect
import math
import numbers
import os
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.arrays import check_no_unit
from laplacebnn.core.settings import holding

#: contextlib is among them since its decorators wrap the library's functions.
_LIBRARY_FOLDERS = (
    str(Path(__file__).parent.parent) + os.sep,
    str(Path(torch.__file__).parent) + os.sep,
    contextlib.__file__,
)
#: The list of the innermost `collect_warnings` on this thread.
_COLLECTED: ContextVar[list[tuple[str, type[Warning]]] | None] = ContextVar("collected", default=None)


class FitWarning(UserWarning):
    """The result was computed, but there is a reason to doubt it.

    The message says what is wrong and what to change. To stop at every such doubt, turn the warning into an error.
    """


class ConvergenceWarning(FitWarning):
    """An iteration stopped before it converged. The result's `converged` is then False.

    It is a kind of `FitWarning`, so a filter for `FitWarning` catches it too.
    """


class TooLargeError(MemoryError, ValueError):
    """The job was refused because it would not fit in memory."""


def warn(message: str, category: type[Warning] = FitWarning) -> None:
    """Issue a warning that points at the user's line: the first frame outside this library and torch."""
    collected = _COLLECTED.get()
    if collected is not None:
        collected.append((message, category))
        return
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def collect_warnings() -> Iterator[list[tuple[str, type[Warning]]]]:
    """Yield a list that receives the (message, category) of this thread's calls of `warn`, which are not issued.

    Unlike `warnings.catch_warnings`, it is safe on threads, and leaves other libraries' warnings alone.
    """
    collected: list[tuple[str, type[Warning]]] = []
    with holding(_COLLECTED, collected):
        yield collected


@contextmanager
def ignore_warning(start: str) -> Iterator[None]:
    """Hide another library's warning whose message has this start.

    One filter is added and then removed. Putting back the whole list, as `warnings.catch_warnings` does, would undo
    what other threads did meanwhile.
    """
    entry = ("ignore", re.compile(re.escape(start)), Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        with suppress(ValueError):  # the user may have reset the filters
            filters.remove(entry)


def check_choice(name: str, value: object, choices: Collection[Any], also: str = "") -> None:
    """Raise a ValueError unless the option `name` is one of `choices`.

    `also` is added to the list in the message, for further choices that the caller has tested itself.
    """
    if any(isinstance(value, type(choice)) and value == choice for choice in choices):
        return
    allowed = [repr(choice) for choice in choices]
    if also:
        allowed.append(also)
    raise ValueError(f"Unknown {name}={value!r}. Choose one of: {', '.join(allowed)}.")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    """Raise a ValueError unless `value` is an integer of at least `minimum`. A bool is refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, but it is {value!r}.")


def check_positive(name: str, value: Any) -> None:
    """Raise a ValueError unless `value` is a positive, finite number."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, but it is {value!r}.")


def check_level(name: str, level: Any) -> None:
    """Raise a ValueError unless `level` is a probability strictly between 0 and 1."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"{name} must be a probability strictly between 0 and 1, such as 0.95, not {level!r}.")


def positive_values(name: str, value: Any) -> float | tuple[float, ...]:
    """Return a positive number as a float, or a sequence, array or tensor of them as a tuple of floats."""
    check_no_unit(value, name)
    items = value.tolist() if isinstance(value, Tensor) else np.asarray(value).tolist()
    if not isinstance(items, list):
        check_positive(name, items)
        return float(items)
    for item in items or [value]:  # an empty sequence is refused as it stands
        check_positive(name, item)
    return tuple(map(float, items))
