"""Rows that are spread over processes, behind the interface of `BaseData`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

from laplacebnn.core.random import cpu_generator, integers, seeded
from laplacebnn.data.base import BaseData
from laplacebnn.data.batch import Batch, concatenate, row_shapes
from laplacebnn.data.communicator import OUT_OF_STEP, Communicator
from laplacebnn.data.dataset import Data


class Shard:
    """This process's rows, of data that is spread over a `torch.distributed` group.

    Pass it wherever training or validation data is accepted. Every process makes the same call with its own shard,
    and gets the same result, for all the data.

    Parameters
    ----------
    data : (x, y), or a re-iterable of such batches
        Shards may differ in size. One with no rows, or None, is empty.
    group : ProcessGroup, optional
        By default all processes.

    Examples
    --------
    A group of one process. Under `torchrun`, `init_process_group("gloo")` needs no other argument.

    >>> dist = torch.distributed
    >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    >>> x = torch.linspace(-1, 1, 20)
    >>> rows = slice(dist.get_rank(), None, dist.get_world_size())
    >>> lb.Shard((x[rows], x[rows].sin()))
    Shard(rank 0 of 1)
    >>> dist.destroy_process_group()
    """

    def __init__(self, data: Any, *, group: Any = None) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError(
                "Shard needs a process group. Launch with `torchrun --standalone --nproc-per-node 2 script.py`, and "
                'call torch.distributed.init_process_group("gloo") first, or "nccl" on GPUs.'
            )
        if distributed.get_rank(group) < 0:
            raise ValueError("This process is not in the group, so it can hold no Shard of it.")
        self.data = data
        self.communicator = Communicator(group)

    def __repr__(self) -> str:
        return f"Shard(rank {self.communicator.rank} of {self.communicator.size})"


def _common_seed(communicator: Communicator, seed: int | None) -> int:
    """Return rank 0's seed, which is drawn at random if it is None."""
    if seed is None:
        seed = int(integers(2**62))
    return communicator.all_gather(seed)[0]


def _check_same_options(communicator: Communicator, options: Any) -> None:
    descriptions = communicator.all_gather(repr(options))
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise ValueError(
                f"Every rank must make the same call. Rank 0 has {descriptions[0]}, and rank {rank} has {description}."
            )


@contextmanager
def synchronized(data: Any, seed: int | None, device: torch.device, options: Any = None) -> Iterator[None]:
    """Seed the block, and if `data` is a `Shard`, keep the ranks in step throughout it.

    All ranks then use rank 0's seed, must pass `options` with the same repr, and raise any error that one of them has.
    """
    if not isinstance(data, Shard):
        with seeded(seed, device):
            yield
        return
    communicator = data.communicator
    with communicator.propagate_errors():
        _check_same_options(communicator, options)
        with seeded(_common_seed(communicator, seed), device):
            yield
        communicator.barrier("the end")


def check_agreement(data: Any, weights: Tensor) -> None:
    """If `data` is a `Shard`, raise a RuntimeError unless all ranks have the same `weights` [P], up to rounding.

    Each rank computes its own weights from the shared sums, so a difference would otherwise go unnoticed.
    """
    if not isinstance(data, Shard):
        return
    stride = 1 + len(weights) // 1000  # a sample of the weights shows any drift
    first, *others = data.communicator.all_gather(weights[::stride])
    tolerance = torch.finfo(first.dtype).eps ** 0.5 * first.norm()
    if any((other - first).norm() > tolerance for other in others):
        raise RuntimeError(OUT_OF_STEP)


def _tensors_and_lists(entries: list[Any]) -> tuple[list[Tensor], list[list[Any]]]:
    """Return the tensors and the lists among the entries of a sum, including those in the fields of dataclasses."""
    values: list[Any] = []
    for entry in entries:
        if dataclasses.is_dataclass(entry):
            values.extend(vars(entry).values())
        else:
            values.append(entry)
    tensors = [value for value in values if isinstance(value, Tensor)]
    lists = [value for value in values if isinstance(value, list)]
    return tensors, lists


def _zeroed(entries: list[Any]) -> list[Any]:
    """Zero the tensors and empty the lists in `entries`, in place, and return it: the sum over no rows."""
    tensors, lists = _tensors_and_lists(entries)
    for tensor in tensors:
        tensor.zero_()
    for items in lists:
        items.clear()
    return entries


class ShardedData(BaseData):
    """The rows of all the ranks in a process group. `BaseData` documents the methods.

    Every rank must make the same calls. Apart from `batches` and `minibatches`, each call gives the same answer on all
    ranks, so that they take the same branches.

    Parameters
    ----------
    communicator : Communicator
    local : Data or None
        This rank's rows, if it has any.
    example : Batch
        A few prepared rows, the same on all ranks. A rank with no rows finds the shapes of a sum from them.
    """

    def __init__(self, communicator: Communicator, local: Data | None, example: Batch) -> None:
        self._communicator = communicator
        self._local = local
        if local is not None:
            local.checks_weights = False
        self._device = example.y.device
        self._rows: int | None = None
        self._last_estimate: list[Tensor] = []
        rereadable = self._true_of_every_shard(lambda local: not local.one_shot)
        super().__init__(example, one_shot=not rereadable)

    def _true_of_every_shard(self, condition: Callable[[Data], bool]) -> bool:
        """Return whether `condition` holds on every rank that has rows."""
        return not self._communicator.barrier("condition", flag=self._local is not None and not condition(self._local))

    @contextmanager
    def _local_random_stream(self, index: int = 0) -> Iterator[None]:
        """Give this rank its own random numbers, without advancing the generator that all ranks keep in step."""
        seed = int(torch.randint(2**40, (), device="cpu", generator=cpu_generator().clone_state()))
        with seeded(seed + self._communicator.rank + self._communicator.size * index, self._device):
            yield

    def _run_locally(self, function: Callable[[Data], Any], if_empty: Any = None) -> Any:
        """Return `function` of this rank's rows, or `if_empty` if it has none. An error is raised on all ranks."""
        with self._communicator.propagate_errors(), self._local_random_stream():
            return if_empty if self._local is None else function(self._local)

    def _read_locally(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the batches, reading each with this rank's own random numbers, since a loader may shuffle."""
        for index in itertools.count():
            with self._local_random_stream(index):
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    @property
    def rows(self) -> int:
        if self._rows is None:
            local_rows = self._run_locally(lambda local: local.rows, if_empty=0)
            self._rows = sum(self._communicator.all_gather(local_rows))
        return self._rows

    @property
    def expected_rows(self) -> int | None:
        local_rows = self._run_locally(lambda local: local.expected_rows, if_empty=0)
        counts = self._communicator.all_gather(local_rows)
        return None if None in counts else sum(counts)

    @property
    def full_batch(self) -> None:
        return None

    @property
    def has_full_batch(self) -> bool:
        return self._true_of_every_shard(lambda local: local.has_full_batch)

    def batches(self, rows: int) -> Iterator[Batch]:
        """Yield only this rank's rows. Combine what is computed from them with `all_gather`."""
        if self._local is None:
            return iter(())
        return self._read_locally(self._local.batches(rows))

    def all_gather(self, items: list[Any]) -> list[Any]:
        return list(itertools.chain(*self._communicator.all_gather(items, self._device)))

    def sum(self, term: Callable[[Batch], list[Any]], rows: int) -> list[Any]:
        with self._communicator.propagate_errors(), self._local_random_stream():
            if self._local is None:
                total = _zeroed(term(self.first))
            else:
                self._local.progress = self.progress
                total = self._local.sum(term, rows)
        tensors, lists = _tensors_and_lists(total)
        any_rank_has_items = self._communicator.barrier([tensor.shape for tensor in tensors], flag=any(lists))
        if any_rank_has_items:
            lists_by_rank = self._communicator.all_gather(lists, self._device)
            for index, items in enumerate(lists):
                items[:] = [item for rank_lists in lists_by_rank for item in rank_lists[index]]
        self._communicator.all_reduce(tensors)
        return total

    def minibatches(self, rows: int) -> Iterator[Batch]:
        """Yield this rank's part of each minibatch, in proportion to its share of the rows."""
        total_rows = self.rows  # This is collective, so an empty rank must take part too.
        if self._local is None:
            return itertools.repeat(self.first)
        return self._read_locally(self._local.minibatches(math.ceil(rows * self._local.rows / total_rows)))

    def estimate(self, term: Callable[[Batch], list[Tensor]], minibatches: Iterator[Batch]) -> list[Tensor]:
        """Add up the ranks' estimates without a barrier, which would wait for the device at every step.

        A rank that fails keeps its error pending, and contributes NaN until the next barrier raises the error.
        """
        communicator = self._communicator
        try:
            if self._local is None or communicator.pending_error:
                total = _zeroed(term(self.first))
            else:
                total = self._local.estimate(term, minibatches)
        except Exception as error:
            if communicator.pending_error is None:
                communicator.pending_error = error
            # Only the shapes matter here. `term` may fail again, so it is the last resort.
            total = [torch.empty_like(entry) for entry in self._last_estimate] or term(self.first)
        if communicator.pending_error:
            total = [entry.fill_(math.nan) for entry in total]
        self._last_estimate = total
        communicator.all_reduce(total)
        return total

    def common_seed(self, seed: int | None) -> int:
        return _common_seed(self._communicator, seed)

    def example_rows(self, count: int) -> Batch:
        sample = self.sample_rows(count)
        return self.first if sample is None else sample

    def sample_rows(self, count: int) -> Batch | None:
        if not self._true_of_every_shard(lambda local: local.in_memory):
            return None
        total_rows = self.rows
        local_sample = self._run_locally(lambda local: local.sample_rows(math.ceil(count * local.rows / total_rows)))
        samples = self.all_gather([] if local_sample is None else [local_sample])
        joinable = [sample for sample in samples if row_shapes(sample) == row_shapes(samples[0])]
        return concatenate(joinable).take(slice(count))

    def cached(self, ordered: bool = True) -> "ShardedData":
        return ShardedData(self._communicator, self._run_locally(lambda local: local.cached(ordered)), self.first)

    def map_batches(self, change: Callable[[Batch], Batch | None], rows: int, most_rows: float) -> "ShardedData | None":
        changed = self._run_locally(lambda local: local.map_batches(change, rows, most_rows))
        example = change(self.first)
        if not self._true_of_every_shard(lambda _: changed is not None) or example is None:
            return None
        return ShardedData(self._communicator, changed, example)

    def append_rows(self, prepared: Batch) -> "ShardedData | None":
        """Append the rows on the first rank that has any, so that sums count them once."""
        if not self.has_full_batch:
            return None
        local = self._local
        receiver = self._communicator.all_gather(local is not None).index(True)
        if local is not None and self._communicator.rank == receiver:
            local = local.append_rows(prepared)
        return ShardedData(self._communicator, local, self.first)
