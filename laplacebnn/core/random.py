"""Random numbers. Each seeded call has its own generators, so calls on different threads do not disturb each other.

The library's own draws pass `generator=generator_on(device)`. Code that takes no generator runs inside `redirected()`.
"""

import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_count
from laplacebnn.core.settings import SharedOverride, holding
from laplacebnn.core.torch_compat import DrawingOperators, may_draw, replace_default_generator

T = TypeVar("T")

#: The generators of the innermost seeded call on this thread, by device.
_GENERATORS: ContextVar[dict[torch.device, torch.Generator]] = ContextVar("generators")
#: Whether this thread is inside `redirected`.
_REDIRECTING = ContextVar("redirecting", default=False)
#: Whether each object that `redirected_if_random` has seen drew random numbers on its first run.
_IS_RANDOM: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()
#: Held while one of torch's global generators has the state of a call's own.
_BORROWING_LOCK = threading.RLock()


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Give the block new generators with this seed, on the CPU and on `device`. With no seed, do nothing.

    They give the numbers that torch's global generators would after `torch.manual_seed(seed)`.
    """
    if seed is None:
        yield
        return
    check_count("seed", seed, minimum=0)
    devices = [CPU, torch.device("cuda", device.index or 0)] if device.type == "cuda" else [CPU]
    generators = {place: torch.Generator(place).manual_seed(int(seed)) for place in devices}
    with holding(_GENERATORS, _GENERATORS.get({}) | generators):
        yield


def generator_on(device: torch.device) -> torch.Generator | None:
    """Return the current call's generator on `device`. Outside a seeded call it is None, for torch's global one."""
    return _GENERATORS.get({}).get(device)


def cpu_generator() -> torch.Generator:
    """Return the generator that draws on the CPU come from: the current call's, or else torch's global one."""
    return generator_on(CPU) or torch.default_generator


def normal(like: Tensor, *shape: int, std: float = 1.0) -> Tensor:
    """Return normal draws of this shape and mean zero, with the dtype and device of `like`."""
    return like.new_empty(shape).normal_(std=std, generator=generator_on(like.device))


def normal_like(like: Tensor) -> Tensor:
    """Return standard normal draws, as `torch.randn_like` does."""
    return torch.empty_like(like).normal_(generator=generator_on(like.device))


def uniform(like: Tensor, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Return uniform draws of this shape between `low` and `high`, with the dtype and device of `like`."""
    return like.new_empty(shape).uniform_(low, high, generator=generator_on(like.device))


def integers(high: int, *shape: int, device: torch.device = CPU) -> Tensor:
    """Return random integers of this shape, from 0 to `high` - 1."""
    return torch.randint(high, shape, device=device, generator=generator_on(device))


def permutation(count: int, device: torch.device) -> Tensor:
    """Return the integers from 0 to `count` - 1 in a random order."""
    return torch.randperm(count, device=device, generator=generator_on(device))


# Code that takes no generator


@contextmanager
def redirected(code: Any = None) -> Iterator[None]:
    """Make code that uses torch's global generators use the current call's instead, on this thread only.

    This adds microseconds to every torch function in the block, so keep the block small. Pass the user's function or
    module as `code` if it may be TorchScript, whose draws can only be caught operator by operator.
    """
    generators = _GENERATORS.get({})
    if not generators:
        yield
        return
    with ExitStack() as stack:
        for device in generators.keys() - {CPU}:
            # The GPU's fused dropout, attention and recurrent kernels accept no generator.
            stack.enter_context(_borrowed(torch.cuda.default_generators[device.index], generators[device]))
            stack.enter_context(holding(_GENERATORS, {CPU: generators[CPU]}))
        stack.enter_context(_STATE_FUNCTIONS)
        stack.enter_context(holding(_REDIRECTING, True))
        stack.enter_context(DrawingOperators(_draw) if _has_torchscript(code) else _DrawingFunctions())
        yield


def redirected_if_random(owner: Any, code: Any) -> AbstractContextManager[None]:
    """Return `redirected(code)`, or a context that costs nothing if `code` drew no numbers on its first run.

    This is for a network or a log density, which runs in the inner loop and seldom draws. The finding is kept for as
    long as `owner` exists.
    """
    if not _GENERATORS.get({}) or _IS_RANDOM.get(owner) is False:
        return nullcontext()
    return redirected(code) if owner in _IS_RANDOM else _first_run(owner, code)


@contextmanager
def _first_run(owner: Any, code: Any) -> Iterator[None]:
    states = {generator: generator.get_state() for generator in _GENERATORS.get().values()}
    with redirected(code):
        yield
    _IS_RANDOM[owner] = any(not torch.equal(generator.get_state(), state) for generator, state in states.items())


def redirected_if_foreign(instance: object) -> AbstractContextManager[None]:
    """Return `redirected()` if `instance` is of the user's own subclass, whose methods may draw with no generator."""
    return nullcontext() if type(instance).__module__.startswith("laplacebnn.") else redirected()


def redirected_items(source: Iterable[T]) -> Iterator[T]:
    """Yield the items of the user's loader, reading each inside `redirected`, since it may shuffle or augment."""
    if type(source) in (list, tuple):
        yield from source
        return
    with redirected():
        items = iter(source)
    while True:
        try:
            with redirected():
                item = next(items)
        except StopIteration:
            return
        yield item


def _has_torchscript(code: Any) -> bool:
    parts = code.modules() if isinstance(code, torch.nn.Module) else [code]
    return any(isinstance(part, torch.jit.ScriptModule | torch.jit.ScriptFunction) for part in parts)


class _DrawingFunctions(torch.overrides.TorchFunctionMode):
    """Intercepts operators only inside the torch functions that may draw, since doing so everywhere is slow."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not may_draw(getattr(func, "__name__", "")):
            return func(*args, **(kwargs or {}))
        with DrawingOperators(_draw):
            return func(*args, **(kwargs or {}))


def _draw(operator: Any, args: Any, kwargs: dict[str, Any], takes_generator: bool) -> Any:
    """Run one of torch's random operators on the current call's generator for the CPU."""
    generator = cpu_generator()
    if takes_generator:
        return operator(*args, **(kwargs | {"generator": generator}))
    # Older releases of torch have no generator for `randn_like` and its kin.
    with nullcontext() if generator is torch.default_generator else _borrowed(torch.default_generator, generator):
        return operator(*args, **kwargs)


@contextmanager
def _borrowed(global_generator: torch.Generator, own: torch.Generator) -> Iterator[None]:
    """Let a global generator continue the numbers of `own` inside the block. Seeded calls take turns at this."""
    with _BORROWING_LOCK:
        before = global_generator.get_state()
        global_generator.set_state(own.get_state())
        try:
            yield
        finally:
            own.set_state(global_generator.get_state())
            global_generator.set_state(before)


class _ThreadGenerator:
    """Stands for the generator that the calling thread draws from.

    Redirected code may call `torch.manual_seed` or `torch.set_rng_state` to repeat its draws, as a checkpointed block
    does, or a data set that crops an image and its mask alike. Those must act on the generator that it draws from.
    """

    def __getattr__(self, name: str) -> Any:
        return getattr(cpu_generator() if _REDIRECTING.get() else torch.default_generator, name)


_STATE_FUNCTIONS = SharedOverride(lambda undo: replace_default_generator(undo, _ThreadGenerator()))


def _continue_in_child() -> None:
    """Hand the call's state to a forked process's global generator, which is the one that a loader's worker seeds."""
    if _REDIRECTING.get():
        torch.default_generator.set_state(cpu_generator().get_state())
        _GENERATORS.set({})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_continue_in_child)
