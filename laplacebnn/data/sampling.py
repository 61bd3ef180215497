"""Making a `DataLoader` yield each of its rows exactly once in a pass.

A training loop may resample or drop rows at no cost. A posterior counts each row that it reads as one observation,
and a prediction must line up with its dataset. The user's loader is never changed: a corrected copy is read instead.
"""

import copy
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import warn
from laplacebnn.core.random import redirected, redirected_items, seeded
from laplacebnn.core.saving.serialize import crc32
from laplacebnn.data.graphs import collate
from laplacebnn.data.inputs import Inputs, as_inputs, count_rows, tensors_of
from laplacebnn.data.loaders import is_empty, split_batch

#: The loaders whose persistent workers are in the middle of a pass.
_BUSY: weakref.WeakSet[DataLoader] = weakref.WeakSet()


def as_loader(source: Any, *, ordered: bool = False, is_shard: bool = False) -> Any:
    """Return a loader of each row of a `Dataset` or a `DataLoader` once, and anything else as it is.

    Warn if that is not what the user's loader yields. `ordered` also asks for the dataset's own order, as a prediction
    needs. `is_shard` says that other processes read the rows which a `DistributedSampler` leaves out.
    """
    if isinstance(source, Dataset) and not isinstance(source, IterableDataset):
        return DataLoader(source, batch_size=256, collate_fn=collate)
    if not isinstance(source, DataLoader):
        return source
    if isinstance(source.dataset, IterableDataset):
        return _corrected_stream(source, ordered)
    if ordered and source.num_workers > 1 and not source.in_order:
        _warn_of_order("in_order=False")
        source = _changed(source, in_order=True)
    given = source.sampler if source.batch_sampler is None else source.batch_sampler
    sampler = _corrected_sampler(given, source.dataset, ordered, is_shard)
    if sampler is given:
        return source
    if source.batch_sampler is None:
        return _changed(source, sampler=sampler)
    return _changed(source, batch_sampler=sampler, sampler=getattr(sampler, "sampler", source.sampler), drop_last=False)


def one_pass(loader: Iterable[Any]) -> Iterator[Any]:
    """Yield a loader's batches, whatever other passes over it are under way.

    Persistent workers serve one pass at a time, and starting a second would rewind the first.
    """
    if not isinstance(loader, DataLoader) or not loader.persistent_workers:
        yield from redirected_items(loader)
    elif loader in _BUSY:
        yield from redirected_items(_changed(loader))
    else:
        _BUSY.add(loader)
        try:
            yield from redirected_items(loader)
        finally:
            _BUSY.discard(loader)


def _changed(loader: DataLoader, **options: Any) -> DataLoader:
    """Return a copy of the loader with these options, which starts its own workers for each pass."""
    changed = copy.copy(loader)
    # A DataLoader refuses to set these attributes, and a subclass's constructor may take other arguments.
    vars(changed).update(options, persistent_workers=False)
    return changed


def _warn_of_drop_last() -> None:
    warn("The loader's drop_last=True would leave rows out, so it was ignored. Set drop_last=False.")


def _warn_of_order(cause: str) -> None:
    warn(
        f"The loader would shuffle its rows ({cause}), so they were read in the dataset's order instead. "
        "The results line up with the dataset, and not with the loader's batches. Pass a loader that keeps the order."
    )


def _corrected_sampler(sampler: Any, dataset: Any, ordered: bool, is_shard: bool) -> Any:
    """Return a sampler of each row that `sampler` can draw, once. That is `sampler` itself if it needs no change."""
    kind = type(sampler)  # A subclass may draw in any way.
    if kind is BatchSampler:
        inner = _corrected_sampler(sampler.sampler, dataset, ordered, is_shard)
        if sampler.drop_last and (not isinstance(inner, Sized) or len(inner) % sampler.batch_size):
            _warn_of_drop_last()
        elif inner is sampler.sampler:
            return sampler
        return BatchSampler(inner, sampler.batch_size, drop_last=False)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        return _checked_distributed_sampler(sampler, is_shard)

    resamples = False
    if kind is RandomSampler or (kind is DistributedSampler and sampler.shuffle):
        rows: Any = range(len(sampler.data_source if kind is RandomSampler else sampler.dataset))
        resamples = getattr(sampler, "replacement", False) or len(sampler) != len(rows)
    elif kind is WeightedRandomSampler:
        rows = sampler.weights.nonzero().flatten().tolist()
        resamples = sampler.replacement or len(sampler) != len(rows)
    elif kind is SubsetRandomSampler:
        rows = sampler.indices
        _check_own_sampler(rows, dataset, ordered)
    else:
        _check_own_sampler(sampler, dataset, ordered)
        return sampler

    if resamples:
        warn(
            f"The loader's {kind.__name__} would repeat some rows and leave out others, so each of its {len(rows):,} "
            "rows was read once instead, unweighted. Pass a loader without that sampler, or a Subset of the rows."
        )
    elif ordered:
        _warn_of_order(f"by its {kind.__name__}")
    else:
        return sampler
    return rows if ordered else SubsetRandomSampler(rows)


def _checked_distributed_sampler(sampler: Any, is_shard: bool) -> Any:
    """Warn if a DistributedSampler would leave out rows or count some twice. For a shard, return its indices."""
    if not is_shard:
        warn(
            "The loader's DistributedSampler gives only this process's rows, in its own order. "
            "Pass lb.Shard(loader) to fit them all, or a loader without that sampler."
        )
        return sampler
    if extra := sampler.total_size - len(sampler.dataset):
        warn(
            f"DistributedSampler {'repeats' if extra > 0 else 'drops'} {abs(extra)} row(s) to make the shards equal. "
            "Shards may differ in size, so pass sampler=range(rank, len(dataset), world_size)."
        )
    return list(sampler)


def _keys(indices: Any) -> Iterator[str]:
    """Yield a name for each row that a sampler, or a sampler of batches, asks its dataset for."""
    for key in indices:
        key = key.tolist() if hasattr(key, "tolist") else key
        # A tuple may be one row's key, unless it comes from a sampler of batches.
        if isinstance(key, list | range) or (isinstance(key, tuple) and hasattr(indices, "batch_size")):
            yield from _keys(key)
        else:
            yield repr(key)


def _check_own_sampler(sampler: Any, dataset: Any, ordered: bool) -> None:
    """Try two passes of a sampler of unknown kind. It cannot be corrected, since it may stand for any of the rows."""
    if isinstance(sampler, range | Iterator) or type(sampler) is SequentialSampler or not isinstance(dataset, Sized):
        return
    with seeded(0, CPU), redirected():
        # A sampler may have no end.
        first, second = (list(islice(_keys(sampler), 2 * len(dataset) + 1)) for _ in range(2))
    name = f"The loader's sampler, a {type(sampler).__name__},"
    counts = Counter(first)
    if counts != Counter(second):
        raise ValueError(
            f"{name} draws other rows on each pass, as sampling with replacement or drop_last does. "
            "Pass a loader without that sampler."
        )
    if ordered and first != second:
        raise ValueError(f"{name} shuffles, so the results would be in no known order. Pass a loader without it.")
    if not ordered and len(counts) < len(first):
        warn(f"{name} repeats rows. Each copy counts as a new observation, which narrows the error bars.")
    if getattr(sampler, "drop_last", False) and len(counts) < len(dataset):
        warn(f"{name} has drop_last=True, and yields {len(counts):,} of {len(dataset):,} rows. Set drop_last=False.")


def _corrected_stream(loader: DataLoader, ordered: bool) -> DataLoader:
    """Return a loader of each row of an `IterableDataset` once. Every worker reads its own copy of such a dataset."""
    if loader.drop_last:
        _warn_of_drop_last()
        loader = _changed(loader, drop_last=False)
    if loader.num_workers < 2 or (not ordered and _workers_divide_rows(loader)):
        return loader
    fault = "repeat its rows or mix their order" if ordered else "repeat its rows"
    warn(
        f"The {loader.num_workers} workers of a loader of an IterableDataset would {fault}, "
        "so one worker read it instead. Set num_workers=1."
    )
    return _changed(loader, num_workers=1)


def _workers_divide_rows(loader: DataLoader) -> bool:
    """Return whether each worker reads its own part of an `IterableDataset`."""

    def inputs(**options: Any) -> Iterator[Inputs]:
        batches = _changed(loader, in_order=True, **options)
        return (as_inputs(split_batch(batch)[0]) for batch in batches if not is_empty(batch))

    with seeded(0, CPU), redirected():
        # The workers take turns. If the first two start differently, and not by chance, no whole pass is needed.
        first, second = ([crc32(*tensors_of(x)) for x in islice(inputs(), 2)] for _ in range(2))
        if first == second and len(set(first)) == 2:
            return True
        return sum(map(count_rows, inputs())) <= sum(map(count_rows, inputs(num_workers=1)))
