"""Progress bars and torch's modes: wrappers that leave the user's state as they found it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import distributed
from tqdm import tqdm

from laplacebnn.core.devices import full_precision

#: A progress bar appears only after this long.
PROGRESS_DELAY_SECONDS = 1.0


def _can_redraw() -> bool:
    """Return whether stderr is a terminal or a notebook, where a bar is drawn over itself."""
    in_notebook = "ipykernel" in sys.modules or "marimo" in sys.modules
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


def progress_bar(label: str, shown: bool, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Return a tqdm bar over `items` that appears after a short delay, and in a distributed job only on rank 0."""
    if shown and distributed.is_available() and distributed.is_initialized():
        shown = distributed.get_rank() == 0
    if shown and not _can_redraw():
        # A log keeps every drawing of a bar, so there it is drawn once a minute.
        # With miniters=1 tqdm's monitor thread forces no drawing, and at position 0 it moves no cursor.
        options |= {"mininterval": 60.0, "miniters": 1, "position": 0}
    return tqdm(items, desc=label, disable=not shown, delay=PROGRESS_DELAY_SECONDS, leave=False, **options)


@contextmanager
def differentiable() -> Iterator[None]:
    """Enable autograd and full precision, even inside the caller's `no_grad`, `inference_mode` or `autocast`."""
    with torch.inference_mode(False), torch.enable_grad(), full_precision():
        yield


def unchanged_on_failure(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an estimator's `fit` so that an error or an interrupt restores the estimator's attributes.

    The backup is a shallow copy, so `method` must assign to attributes and never change their values in place.
    """

    @wraps(method)
    def guarded(self: Any, *arguments: Any, **options: Any) -> Any:
        before = dict(vars(self))
        try:
            return method(self, *arguments, **options)
        except BaseException:
            self.__dict__ = before
            raise

    return guarded
