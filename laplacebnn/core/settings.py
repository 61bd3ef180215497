"""Changing settings that belong to the whole process, so that threads leave them as the user had them."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_THREAD_COUNT_LOCK = threading.Lock()


@contextmanager
def holding(variable: ContextVar, value: Any) -> Iterator[None]:
    """Give a context variable this value inside the block, on this thread only."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class SharedOverride:
    """A context that changes global settings, and restores them when the last thread leaves it.

    If each thread restored what it had found, the last to leave could put back another thread's change.

    Parameters
    ----------
    override : callable
        Runs on every entry. It changes the settings that need it, and pushes their undoing onto the `ExitStack`.
    """

    def __init__(self, override: Callable[[ExitStack], None]) -> None:
        self._override = override
        self._lock = threading.RLock()
        self._undo = ExitStack()
        self._users = 0

    @property
    def is_in_use(self) -> bool:
        """Whether any thread is inside, so that the settings may not be the user's."""
        return self._users > 0

    def __enter__(self) -> None:
        with self._lock:
            self._override(self._undo)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Run this thread's torch operations on `count` threads inside the block."""
    before = _set_own_thread_count(count)
    try:
        yield
    finally:
        _set_own_thread_count(before)


def _set_own_thread_count(count: int) -> int:
    """Set torch's number of threads for the calling thread alone, and return the previous number."""
    with _THREAD_COUNT_LOCK:
        before = torch.get_num_threads()
        if count != before:
            # `set_num_threads` also sets the number that new threads start with. Only a new thread can read that,
            # or write it back without changing the caller's own.
            with ThreadPoolExecutor(1) as new_thread:
                default = new_thread.submit(torch.get_num_threads).result()
                torch.set_num_threads(count)
                new_thread.submit(torch.set_num_threads, default).result()
    return before
