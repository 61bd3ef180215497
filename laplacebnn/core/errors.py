"""Warnings, and the checks on options and sizes that run before any work."""

import inspect
import math
import numbers
import os
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LIBRARY_FOLDERS = (str(Path(__file__).parent.parent) + os.sep, str(Path(torch.__file__).parent) + os.sep)


class FitWarning(UserWarning):
    """The result was computed, but there is a reason to doubt it."""


class ConvergenceWarning(FitWarning):
    """An iteration stopped before it converged."""


class TooLargeError(MemoryError, ValueError):
    """The job was refused because it would not fit in memory."""


def warn(message: str, category: type[Warning] = FitWarning) -> None:
    """Warn at the user's own line, however deep in the library the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def check_choice(name: str, value: object, choices: Collection[Any], also: str = "") -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        listed = ", ".join([*map(repr, choices), *filter(None, [also])])
        raise ValueError(f"Unknown {name}={value!r}. Choose one of: {listed}.")


def check_count(name: str, value: Any, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, but it is {value!r}.")


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, but it is {value!r}.")


def positive_values(name: str, value: Any) -> float | tuple[float, ...]:
    """A number or a sequence of them, in any container, as immutable positive floats."""
    listed = value.tolist() if isinstance(value, Tensor) else np.asarray(value).tolist()
    for item in (listed or [value]) if isinstance(listed, list) else [listed]:
        check_positive(name, item)
    return tuple(map(float, listed)) if isinstance(listed, list) else float(listed)
