"""Rows that are spread over processes, behind the interface of `Data`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from laplacebnn.core.runtime import seeded
from laplacebnn.data.batch import Batch, join, row_shapes
from laplacebnn.data.communicator import OUT_OF_STEP, Communicator
from laplacebnn.data.dataset import Data


class Shard:
    """This process's rows, of data that is spread over a `torch.distributed` group.

    It goes wherever training or validation data does. Every process makes the same call with its own shard, and gets
    the same, whole result.

    Parameters
    ----------
    data : (x, y), or a re-iterable of such batches
        Shards may differ in size. One with no rows, or None, is empty.
    group : ProcessGroup, optional
        By default all processes.
    """

    def __init__(self, data: Any, *, group: Any = None) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError(
                "Shard needs a process group. Launch with `torchrun --standalone --nproc-per-node 2 script.py`, and "
                'call torch.distributed.init_process_group("gloo") first, or "nccl" on GPUs.'
            )
        if distributed.get_rank(group) < 0:
            raise ValueError("This process is not in the group, so it can hold no Shard of it.")
        self.data, self._communicator = data, Communicator(group)

    def __repr__(self) -> str:
        return f"Shard(rank {self._communicator.rank} of {self._communicator.size})"


def _common_seed(peers: Communicator, seed: int | None) -> int:
    return peers.gather(int(torch.randint(2**62, (), device="cpu")) if seed is None else seed)[0]


@contextmanager
def synchronized(data: Any, seed: int | None, device: torch.device, options: Any = None) -> Iterator[None]:
    """Seed a computation. On a `Shard` all ranks take rank 0's seed, must have the same `options`, and fail as one."""
    if not isinstance(data, Shard):
        with seeded(seed, device):
            yield
        return
    peers = data._communicator
    with peers.together():
        given = peers.gather(repr(options))
        if other := next((rank for rank, text in enumerate(given) if text != given[0]), None):
            raise ValueError(
                f"Every rank must make the same call. Rank 0 has {given[0]}, and rank {other} has {given[other]}."
            )
        with seeded(_common_seed(peers, seed), device):
            yield
        peers.barrier("the end")


def check_agreement(data: Any, weights: Tensor) -> None:
    """Each rank has done its own arithmetic on the common sums, and a difference there would otherwise go unseen."""
    if isinstance(data, Shard):
        sample = weights[:: 1 + len(weights) // 1000]
        first, *others = data._communicator.gather(sample)
        if any((other - first).norm() > torch.finfo(first.dtype).eps ** 0.5 * first.norm() for other in others):
            raise RuntimeError(OUT_OF_STEP)


def _parts(entries: list[Any]) -> tuple[list[Tensor], list[list[Any]]]:
    """The tensors and the lists among the entries of a sum, and among the fields of those that are dataclasses."""
    parts = [part for e in entries for part in (vars(e).values() if dataclasses.is_dataclass(e) else [e])]
    return [part for part in parts if isinstance(part, Tensor)], [part for part in parts if isinstance(part, list)]


def _nothing(entries: list[Any]) -> list[Any]:
    tensors, lists = _parts(entries)
    for tensor in tensors:
        tensor.zero_()
    for items in lists:
        items.clear()
    return entries


class ShardedData(Data):
    """Everything that a rank learns of it is the same on all ranks, so that they take the same branches.

    Parameters
    ----------
    own : Data or None
        This rank's rows, if it has any.
    example : Batch
        A few prepared rows that all ranks have. They give an empty rank the shapes of its zeros.
    """

    def __init__(self, peers: Communicator, own: Data | None, example: Batch) -> None:
        self._communicator, self._own, self.first, self.progress = peers, own, example, False
        self._rows, self._held, self._device = None, None, example.y.device
        self._last_estimate: list[Tensor] = []
        self.one_shot = any(peers.gather(own is not None and own.one_shot))

    @contextmanager
    def _alone(self, turn: int = 0) -> Iterator[None]:
        """Work on this rank's rows draws its own random numbers, and leaves the common stream where it was."""
        with torch.random.fork_rng(devices=[]):
            seed = int(torch.randint(2**40, (), device="cpu"))
        with seeded(seed + self._communicator.rank + self._communicator.size * turn, self._device):
            yield

    def _each(self, work: Callable[[Data], Any], empty: Any = None) -> Any:
        with self._communicator.together(), self._alone():
            return empty if self._own is None else work(self._own)

    @property
    def rows(self) -> int:
        if self._rows is None:
            self._rows = sum(self._communicator.gather(self._each(lambda own: own.rows, 0)))
        return self._rows

    @property
    def expected_rows(self) -> int | None:
        counts = self._communicator.gather(self._each(lambda own: own.expected_rows, 0))
        return None if None in counts else sum(counts)

    @property
    def is_table(self) -> bool:
        return all(self._communicator.gather(self._own is None or self._own.is_table))

    def batches(self, rows: int) -> Iterator[Batch]:
        """This rank's alone. What is found from them must be `pooled`."""
        batches = iter(()) if self._own is None else self._own.batches(rows)
        return self._drawn_alone(batches)

    def _drawn_alone(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        for turn in itertools.count():
            with self._alone(turn):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def all_gather(self, items: list[Any]) -> list[Any]:
        return [item for some in self._communicator.gather(items, self._device) for item in some]

    def common_seed(self, seed: int | None) -> int | None:
        return _common_seed(self._communicator, seed)

    def sum(self, term: Callable[[Batch], list[Any]], rows: int) -> list[Any]:
        with self._communicator.together(), self._alone():
            if self._own is not None:
                self._own.progress = self.progress
            total = _nothing(term(self.first)) if self._own is None else self._own.sum(term, rows)
        tensors, lists = _parts(total)
        if self._communicator.barrier([tensor.shape for tensor in tensors], flag=any(lists)):
            for items, everyones in zip(lists, zip(*self._communicator.gather(lists, self._device))):
                items[:] = itertools.chain(*everyones)
        self._communicator.add(tensors)
        return total

    def minibatches(self, rows: int) -> Iterator[Batch]:
        """This rank's part of each, in proportion to its rows."""
        total = self.rows  # counted by all ranks, the empty ones too
        if self._own is None:
            return itertools.repeat(self.first)
        return self._drawn_alone(self._own.minibatches(math.ceil(rows * self._own.rows / total)))

    def estimate(self, term: Callable[[Batch], list[Tensor]], minibatches: Iterator[Batch]) -> list[Tensor]:
        """A meeting would wait for the device in every step. A rank that fails sends NaN until there is one."""
        try:
            if self._own is None or self._communicator.pending:
                total = _nothing(term(self.first))
            else:
                total = self._own.estimate(term, minibatches)
        except Exception as error:
            self._communicator.pending = self._communicator.pending or error
            total = [torch.empty_like(entry) for entry in self._last_estimate] or term(self.first)
        if self._communicator.pending:
            total = [entry.fill_(math.nan) for entry in total]
        self._last_estimate = total
        self._communicator.add(total)
        return total

    def some_rows(self, count: int) -> Batch:
        return self.fair_rows(count) or self.first

    def fair_rows(self, count: int) -> Batch | None:
        total = self.rows if all(self._communicator.gather(self._own is None or self._own.in_memory)) else None
        if total is None:
            return None
        mine = self._each(lambda own: own.fair_rows(math.ceil(count * own.rows / total)))
        pieces = self.all_gather([] if mine is None else [mine])
        return join([piece for piece in pieces if row_shapes(piece) == row_shapes(pieces[0])]).take(slice(count))

    def cached(self, ordered: bool = True) -> Data:
        return ShardedData(self._communicator, self._each(lambda own: own.cached(ordered)), self.first)

    def mapped(self, change: Callable[[Batch], Batch | None], rows: int, most_rows: float) -> Data | None:
        own, example = self._each(lambda own: own.mapped(change, rows, most_rows)), change(self.first)
        if not all(self._communicator.gather(own is not None or self._own is None)) or example is None:
            return None
        return ShardedData(self._communicator, own, example)

    def with_rows(self, prepared: Batch) -> Data | None:
        if not self.is_table:
            return None
        taker = self._communicator.gather(self._own is not None).index(True)
        own = self._own and (self._own.with_rows(prepared) if self._communicator.rank == taker else self._own)
        return ShardedData(self._communicator, own, self.first)
