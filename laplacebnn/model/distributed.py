"""One problem on every rank, from a `Shard`: the same model and probe, and sums that span the group."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from laplacebnn.core.checks import differ
from laplacebnn.core.errors import warn
from laplacebnn.core.runtime import seeded
from laplacebnn.data.communicator import Communicator, format_ranks
from laplacebnn.data.dataset import Data, NoRowsError
from laplacebnn.data.distributed import Shard, ShardedData
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

SHARED_ROWS = 4


def read_problem(model: Model, source: Any) -> Problem:
    sampler = getattr(source.data if isinstance(source, Shard) else source, "sampler", None)
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        _check_sampler(sampler, isinstance(source, Shard))
    if not isinstance(source, Shard):
        return Problem(model, source)
    peers = source._communicator
    with peers.together():
        return _shared_problem(_common_model(model, peers), source.data, peers)


def _check_sampler(sampler: DistributedSampler, sharded: bool) -> None:
    if not sharded:
        warn("The loader's DistributedSampler gives only this process's rows. Pass lb.Shard(loader) to use them all.")
    elif extra := sampler.total_size - len(sampler.dataset):  # type: ignore[arg-type]
        warn(
            f"DistributedSampler {'repeats' if extra > 0 else 'drops'} {abs(extra)} row(s) to make the shards equal. "
            "They need not be: pass sampler=range(rank, len(dataset), world_size)."
        )


def _checksum(*tensors: Tensor) -> int:
    total = 0
    for tensor in tensors:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
        total = zlib.crc32(flat.view(torch.uint8).numpy().data, total)
    return total


def _require_same(peers: Communicator, facts: dict[str, Any]) -> None:
    everyones = peers.gather(facts)
    for name, value in everyones[0].items():
        if others := [rank for rank, theirs in enumerate(everyones) if theirs[name] != value]:
            raise ValueError(_different_models(name, others))


def _different_models(what: str, ranks: list[int]) -> str:
    return (
        f"The ranks start from different models: {format_ranks(ranks)} and rank 0 differ in the {what}. "
        "Build the model with the same seed on every rank, or load the same weights."
    )


def _common_model(model: Model, peers: Communicator) -> Model:
    network, module = model.function, model.function.module
    layout = [(name, value.shape, value.dtype) for name, value in (*module.named_parameters(), *module.named_buffers())]
    facts = {
        "network's layers": layout,
        "kind of device": network.device.type,
        "free weights": [
            (slot.name, _checksum(slot.entries) if slot.index is not None else 0) for slot in network.slices
        ],
        "weights": _checksum(model.weights, *module.parameters()),
        "likelihood": (type(model.likelihood).__name__, model.betas.tolist()),
        "prior": (model.groups, _checksum(model.prior_precision, model.offset(torch.zeros_like(model.weights)))),
    }
    _require_same(peers, facts)
    if all(peers.gather(model.replicated)):
        # DistributedDataParallel would hand out rank 0's buffers, such as BatchNorm's, at its next call.
        return model.with_buffers(peers.gather(list(module.buffers()) if peers.rank == 0 else None)[0])
    _require_same(peers, {"network's buffers": _checksum(*module.buffers())})
    return model


def _own_data(model: Model, source: Any) -> Data | None:
    """Checked against the model, as in one process."""
    try:
        with seeded(int(torch.initial_seed()), model.function.device):  # a loader draws numbers, and no loader none
            return None if source is None else Problem(model, source).data
    except NoRowsError:
        return None


class _Holding(NamedTuple):
    """What a rank tells the others of its rows."""

    rank: int
    columns: tuple[str, ...] | None
    signature: tuple[int | None, int]

    @classmethod
    def of(cls, rank: int, data: Data) -> "_Holding":
        signature = data.rows if data.in_memory else None, _checksum(*data.first.take(slice(1000)).tensors)
        return cls(rank, data.columns, signature)


def _common_columns(holdings: list[_Holding]) -> tuple[str, ...] | None:
    first, *others = [holding for holding in holdings if holding.columns] or holdings[:1]
    for other in others:
        if other.columns != first.columns:
            raise ValueError(
                f"Rank {first.rank} has the columns {first.columns}, but rank {other.rank} has {other.columns}. "
                "Pass the same columns in the same order."
            )
    return first.columns


def _shared_problem(model: Model, source: Any, peers: Communicator) -> Problem:
    own = _own_data(model, source)
    holdings = [holding for holding in peers.gather(own and _Holding.of(peers.rank, own)) if holding]
    if not holdings:
        raise NoRowsError("Every shard is empty, so there are no rows. Pass at least one example on some rank.")
    leader = holdings[0]
    if len(holdings) > 1 and all(h.signature == leader.signature for h in holdings):
        warn("Every rank passed the same rows, which counts each of them several times. Give each rank its own part.")
    example = peers.gather(own.first.take(slice(SHARED_ROWS)) if own and peers.rank == leader.rank else None)
    problem = Problem(model, example[leader.rank], _common_columns(holdings))
    scores = problem.model.likelihood.log_prob(problem.example_output, problem.example_batch.y).nan_to_num(0, 0, 0)
    for what, values in zip(("network's outputs", "likelihood"), zip(*peers.gather((problem.example_output, scores)))):
        if others := [rank for rank, value in enumerate(values) if differ(values[0], value)]:
            raise ValueError(_different_models(what, others))
    problem.data = ShardedData(peers, own, problem.data.some_rows(SHARED_ROWS))
    return problem
