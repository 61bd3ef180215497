"""The rows of one process: batching, caching and summing over them."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.devices import CPU
from laplacebnn.core.random import permutation
from laplacebnn.core.runtime import progress_bar
from laplacebnn.data.base import BaseData
from laplacebnn.data.batch import Batch, concatenate, projection, row_shapes
from laplacebnn.data.graphs import Graph, is_geometric, own_targets
from laplacebnn.data.inputs import byte_size, column_names, is_array, map_inputs, row_size
from laplacebnn.data.loaders import as_batch, is_empty, is_xy_pair, split_batch
from laplacebnn.data.sampling import as_loader, one_pass
from laplacebnn.data.targets import Targets
from laplacebnn.data.weights import WeightTally

#: Data up to this size is copied into memory.
MAX_CACHED_BYTES = 64 * 2**20


class NoRowsError(ValueError):
    """The data has no rows. Only a `Shard` may be empty."""


class Data(BaseData):
    """The user's rows, given as (x, y) or as an iterable of batches. `BaseData` documents the methods.

    Attributes
    ----------
    first : Batch
        The first batch. It is not prepared, unless the data is cached.
    in_memory : bool
        Whether the rows were given as (x, y), or have been cached.
    columns : tuple of str or None
        The column names, if x is a data frame.
    prepare : callable
        `prepare(batch, first_row)` checks a batch and gives it the network's dtype and device. `first_row` is the
        batch's position in the data, for error messages. It does nothing until a `Problem` sets it.
    checks_weights : bool
        Whether the next whole pass is to check the weights. One shard of the rows cannot judge them.
    weights_are_frequencies : bool
        Whether the weights' sum matters, as it does to a fit and does not to an average.
    """

    def __init__(self, source: Any) -> None:
        source = as_loader(source)
        if is_geometric(source):
            source = (source, own_targets(source))
        if not isinstance(source, Iterable) or is_array(source):
            raise TypeError(f"data must be (x, y) or a loader of batches, not {type(source).__name__}.")
        self.in_memory = is_xy_pair(source)
        self._source: Any = [source] if self.in_memory else source
        stream = itertools.filterfalse(is_empty, one_pass(self._source))
        loaded = next(stream, None)
        if loaded is None:
            raise NoRowsError("The data has no rows. Pass at least one example; a generator may be used up.")
        super().__init__(as_batch(loaded), one_shot=isinstance(source, Iterator))
        self.columns = column_names(split_batch(loaded)[0])
        self.prepare: Callable[[Batch, int], Batch] = lambda batch, first_row: batch
        # The pass that was started to look at the first batch. The next reader finishes it.
        self._started_pass: Iterator[Any] | None = itertools.chain([loaded], stream)
        self._cache: list[Batch] | None = None
        self._is_ordered = False
        self._rows: int | None = None
        self.checks_weights = True
        self.weights_are_frequencies = True
        self.keeps_batches = isinstance(self.first.x, Graph)
        if self.in_memory:
            self._source = [self.first]
            self._started_pass = None
            self._rows = len(self.first.y)

    def __getstate__(self) -> dict[str, Any]:
        # A running iterator cannot be copied.
        return {**self.__dict__, "_started_pass": None}

    @property
    def rows(self) -> int:
        if self._rows is None:
            self._rows = sum(len(batch.y) for batch in self.batches(rows=1024))
        return self._rows

    @property
    def expected_rows(self) -> int | None:
        sampler = getattr(self._source, "sampler", None)
        if self._rows is None and isinstance(sampler, Sized) and getattr(self._source, "batch_size", None):
            return len(sampler)
        return self._rows if self.one_shot else self.rows

    @property
    def full_batch(self) -> Batch | None:
        return self._cache[0] if self._cache and len(self._cache) == 1 else None

    def _read(self) -> Iterator[Batch]:
        """Return one pass over the source's batches, not yet prepared."""
        stream = self._started_pass
        self._started_pass = None
        if stream is None:
            self.require_second_pass("this")
            stream = itertools.filterfalse(is_empty, one_pass(self._source))
        return map(as_batch, stream)

    def batches(self, rows: int) -> Iterator[Batch]:
        # Large batches are cut into pieces, and pieces of one shape are buffered until they fill a batch.
        buffer: list[Batch] = []
        buffered_rows = 0
        rows_read = 0
        tally = WeightTally()
        for batch in self._cache or self._read():
            if self.checks_weights:
                tally.add(batch.y)
            fitting_rows = max(1, rows * row_size(self.first.x) // row_size(batch.x))
            max_rows = len(batch.y) if self.keeps_batches else fitting_rows
            for start in range(0, len(batch.y), max_rows):
                piece = batch if len(batch.y) <= max_rows else batch.take(slice(start, start + max_rows))
                if not self._cache:
                    piece = self.prepare(piece, rows_read)
                if buffer and (buffered_rows + len(piece.y) > max_rows or row_shapes(piece) != row_shapes(buffer[0])):
                    yield concatenate(buffer)
                    buffer = []
                    buffered_rows = 0
                buffer.append(piece)
                buffered_rows += len(piece.y)
                rows_read += len(piece.y)
        if not buffer:
            raise ValueError("The data gave no rows on a second pass. Pass a list or a DataLoader.")
        if self._rows not in (None, rows_read):
            raise ValueError(
                f"The data gave {self._rows:,} rows on one pass and {rows_read:,} on another. "
                "Pass a loader that yields the same rows each time, or a list of its batches."
            )
        self._rows = rows_read
        if self.checks_weights:
            self.checks_weights = False
            tally.check(self.weights_are_frequencies)
        yield concatenate(buffer)

    def sum(self, term: Callable[[Batch], list[Any]], rows: int) -> list[Any]:
        table = self.full_batch
        if table is not None and self.rows <= rows:
            return term(table)
        batches = self.batches(rows)
        if self.progress:
            batches = progress_bar("Reading the data", True, batches, unit=" batches")
        total: list[Any] = []
        for batch in batches:
            if not total:
                total = term(batch)
                continue
            for index, entry in enumerate(term(batch)):
                total[index] += entry
        return total

    def minibatches(self, rows: int) -> Iterator[Batch]:
        while True:
            yield from self._epoch(rows)

    def _epoch(self, rows: int) -> Iterator[Batch]:
        """Yield one pass of minibatches, in a random order if the rows are in memory."""
        table = self.full_batch
        if table is not None and (len(table.y) <= rows or self.keeps_batches):
            yield table
        elif table is not None:
            for indices in _shuffled_indices(len(table.y), rows, table.y.device):
                yield table.take(indices)
        elif self._cache:
            # The rows may differ in shape, so whole batches are shuffled.
            batches = list(self.batches(rows))
            for index in permutation(len(batches), CPU).tolist():
                yield batches[index]
        elif self.in_memory and not self.keeps_batches:
            for indices in _shuffled_indices(len(self.first.y), rows, CPU):
                yield self.prepare(self.first.take(indices), 0)
        else:
            yield from self.batches(rows)

    def estimate(self, term: Callable[[Batch], list[Tensor]], minibatches: Iterator[Batch]) -> list[Tensor]:
        batch = next(minibatches)
        factor = self.rows / len(batch.y)
        return term(batch) if factor == 1 else [entry.mul_(factor) for entry in term(batch)]

    def example_rows(self, count: int) -> Batch:
        """Return up to `count` rows of the first batch, the same on every call."""
        example = self.first if self.keeps_batches else self.first.take(slice(count))
        return example if self._cache else self.prepare(example, 0)

    def sample_rows(self, count: int) -> Batch | None:
        if not self.in_memory or self.keeps_batches:
            return None
        if self.full_batch is not None:
            # `_content_order` has already mixed the rows.
            return self.full_batch.take(slice(count))
        return next(self.minibatches(count))

    def cached(self, ordered: bool = True) -> "Data":
        if self._is_ordered:
            return self
        # Each batch is a small part of the limit, so little is read beyond it.
        batch_numel = MAX_CACHED_BYTES // 64
        batches = []
        total_bytes = 0
        for batch in self.batches(max(1, batch_numel // row_size(self.first.x))):
            total_bytes += byte_size(*batch.tensors)
            if total_bytes <= MAX_CACHED_BYTES:
                batches.append(batch)
            elif not self.in_memory:
                break  # Rows in memory are cheap to read, so all of those are checked.
        if total_bytes > MAX_CACHED_BYTES:
            return self
        if self.keeps_batches or any(row_shapes(batch) != row_shapes(batches[0]) for batch in batches):
            return copy.copy(self).hold([Batch(map_inputs(Tensor.clone, x), y.map(Tensor.clone)) for x, y in batches])
        table = concatenate(batches)
        order = _content_order(table) if ordered else torch.arange(len(table.y), device=table.y.device)
        # Indexing by a tensor copies, so the cache never shares the user's memory.
        return copy.copy(self).hold([table.take(order)], ordered)

    def map_batches(self, change: Callable[[Batch], Batch | None], rows: int, most_rows: float) -> "Data | None":
        if (self.expected_rows or 0) > most_rows:
            return None
        changed = []
        for batch in map(change, self.batches(rows)):
            if batch is None:
                return None
            changed.append(batch)
        return copy.copy(self).hold(changed)

    def append_rows(self, prepared: Batch) -> "Data | None":
        if self.full_batch is None:
            return None
        return copy.copy(self).hold([self.full_batch, prepared])

    def hold(self, prepared: list[Batch], is_ordered: bool = False) -> "Data":
        """Take the `prepared` batches as the rows, in the place of the source, and return this object."""
        self._cache = prepared
        self._is_ordered = is_ordered
        self._source = None
        self.checks_weights = False
        self._rows = sum(len(batch.y) for batch in prepared)
        self.first = prepared[0]
        self.in_memory = True
        self.one_shot = False
        return self


def _shuffled_indices(total: int, batch_size: int, device: torch.device) -> Sequence[Tensor]:
    """Split a random permutation of `total` indices into nearly equal parts of at most `batch_size`."""
    return permutation(total, device).tensor_split(math.ceil(total / batch_size))


def _content_order(table: Batch) -> Tensor:
    """Return a permutation [N] that mixes the rows in the same way, whatever their order and their columns' units.

    It ignores the targets' signs, so that a fit to -y can mirror the fit to y exactly.
    """
    keys, order = _content_keys(table).sort(stable=True)
    if not keys.diff().all():  # the targets' signs only settle ties
        signed = _known_values(table.y)[order].nan_to_num(0).reshape(len(keys), -1).sum(1)
        by_sign = signed.argsort(stable=True)
        order = order[by_sign[keys[by_sign].argsort(stable=True)]]
    return order[fixed_noise(keys, len(keys)).argsort()]


def _content_keys(table: Batch) -> Tensor:
    """Return a number for each row. Rows may differ only in what is known of them."""
    options = map(_within_range, table.y.entrywise().options.values())
    sizes = torch.stack([_within_range(_known_values(table.y)).abs_(), *options], 1)
    return projection(Batch(map_inputs(_within_range, table.x), Targets.unchecked(sizes)))


def _known_values(y: Targets) -> Tensor:
    """Return the values, with NaN for the arbitrary placeholder of a missing one."""
    return y.values.double().where(y.entry_weights > 0, torch.nan)


def _within_range(values: Tensor) -> Tensor:
    """Map each column's range to [-1, 1], and NaN to 0. The ends of a range do not depend on the rows' order."""
    values = values.double()
    low = values.nan_to_num(math.inf).amin(0)
    high = values.nan_to_num(-math.inf).amax(0)
    return (values - low).sub_(high - values).div_(high - low).nan_to_num_(0, 0, 0)
