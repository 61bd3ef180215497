"""Progress bars and torch's modes: wrappers that leave the user's state as they found it."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any, Self

import torch
from torch import distributed
from tqdm import tqdm

from laplacebnn.core.devices import full_precision, has_full_precision

#: A progress bar appears only after this long.
PROGRESS_DELAY_SECONDS = 1.0


def _can_redraw() -> bool:
    """Return whether stderr is a terminal or a notebook, where a bar is drawn over itself."""
    in_notebook = "ipykernel" in sys.modules or "marimo" in sys.modules
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


class _HiddenBar:
    """Stands for a bar that is not shown. A disabled tqdm takes as long as a small network's forward pass."""

    def __init__(self, items: Any, total: float | None) -> None:
        self._items = items
        self.total = total

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def update(self, count: float = 1) -> None:
        pass


def progress_bar(label: str, shown: bool, items: Iterable[Any] | None = None, **options: Any) -> Any:
    """Return a tqdm bar over `items` that appears after a short delay, and in a distributed job only on rank 0."""
    if shown and distributed.is_available() and distributed.is_initialized():
        shown = distributed.get_rank() == 0
    if not shown:
        return _HiddenBar(items, options.get("total"))
    if not _can_redraw():
        # A log keeps every drawing of a bar, so there it is drawn once a minute.
        # With miniters=1 tqdm's monitor thread forces no drawing, and at position 0 it moves no cursor.
        options |= {"mininterval": 60.0, "miniters": 1, "position": 0}
    return tqdm(items, desc=label, delay=PROGRESS_DELAY_SECONDS, leave=False, **options)


@contextmanager
def differentiable() -> Iterator[None]:
    """Enable autograd and full precision, even inside the caller's `no_grad`, `inference_mode` or `autocast`."""
    with torch.inference_mode(False), torch.enable_grad(), full_precision():
        yield


def differentiable_on(device: torch.device) -> AbstractContextManager[Any]:
    """Return `differentiable()` for work on one device. It costs next to nothing under torch's usual settings."""
    if not has_full_precision(device):
        return differentiable()
    # Leaving inference mode turns autograd on too.
    return torch.inference_mode(False)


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
