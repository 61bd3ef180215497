"""Building a `Problem` from the user's data, which may be a `Shard` of rows that are spread over several ranks.

With a shard, every rank gets the same model and the same example batch, and sums over the data cover all ranks.
"""

from typing import Any, NamedTuple

import torch

from laplacebnn.core.checks import differ
from laplacebnn.core.devices import copy_to_device
from laplacebnn.core.errors import warn
from laplacebnn.core.random import cpu_generator, seeded
from laplacebnn.core.saving.serialize import crc32
from laplacebnn.data.communicator import Communicator, format_ranks
from laplacebnn.data.dataset import Data, NoRowsError
from laplacebnn.data.distributed import Shard, ShardedData
from laplacebnn.data.sampling import as_loader
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: How many rows one rank sends to all the others, as their common example.
SHARED_ROWS = 4


def read_problem(model: Model, source: Any) -> Problem:
    """Return the problem of the `standardised` model on `source`. If that is a `Shard`, every rank must call this."""
    return read_in_user_units(model, source).standardised().require_independent_rows()


def read_in_user_units(model: Model, source: Any) -> Problem:
    """Return the problem of the model as it is. Its rows may have links."""
    if not isinstance(source, Shard):
        return Problem(model, source)
    local_source = as_loader(source.data, is_shard=True)
    communicator = source.communicator
    with communicator.propagate_errors():
        return _sharded_problem(_common_model(model, communicator), local_source, communicator)


def _different_models_error(what: str, ranks: list[int]) -> ValueError:
    return ValueError(
        f"The ranks start from different models: {format_ranks(ranks)} and rank 0 differ in the {what}. "
        "Build the model with the same seed on every rank, or load the same weights."
    )


def _check_same_facts(communicator: Communicator, facts: dict[str, Any]) -> None:
    """Raise an error that names the first of these facts on which any rank differs from rank 0."""
    facts_by_rank = communicator.all_gather(facts)
    for name, expected in facts_by_rank[0].items():
        if ranks := [rank for rank, found in enumerate(facts_by_rank) if found[name] != expected]:
            raise _different_models_error(name, ranks)


def _model_facts(model: Model) -> dict[str, Any]:
    """Return what must be equal on all ranks, by the words that an error message uses for each."""
    network = model.function
    module = network.module
    tensors = (*module.named_parameters(), *module.named_buffers())
    expansion = model.weight_prior.expand(model.weights)
    negated_prior_mean = model.weight_prior.offset(torch.zeros_like(model.weights))
    return {
        "network's layers": [(name, value.shape, value.dtype) for name, value in tensors],
        "kind of device": network.device.type,
        "free weights": [
            (parameter.name, 0 if parameter.index is None else crc32(parameter.index)) for parameter in network.slices
        ],
        "weights": crc32(model.weights, *module.parameters()),
        "likelihood": (type(model.likelihood).__name__, model.likelihood.hyperparameters()),
        "prior": (model.groups, crc32(model.prior_precision, negated_prior_mean)),
        "units": model.unit_map and crc32(*model.unit_map.units),
        "named priors": expansion and expansion.error,
    }


def _common_model(model: Model, communicator: Communicator) -> Model:
    """Check that all ranks have the same model, and return it."""
    _check_same_facts(communicator, _model_facts(model))
    buffers = list(model.function.module.buffers())
    if all(communicator.all_gather(model.replicated)):
        # DistributedDataParallel would broadcast rank 0's buffers, such as BatchNorm's, at its next call. Do the same.
        buffers_by_rank = communicator.all_gather(buffers if communicator.rank == 0 else None)
        model = copy_to_device(model, model.device, model.copies_on(model.device)) if buffers else model
        for own, given in zip(model.function.module.buffers(), buffers_by_rank[0]):
            own.copy_(given)
        return model
    _check_same_facts(communicator, {"network's buffers": crc32(*buffers)})
    return model


def _local_data(model: Model, source: Any) -> Any:
    """Return this rank's `Data`, checked against the model as in a single process, or None if it has no rows."""
    try:
        # A loader draws random numbers and a rank without one does not, but all generators must stay in step.
        with seeded(cpu_generator().initial_seed(), model.function.device):
            problem = None if source is None else Problem(model, source)
    except NoRowsError:
        return None
    if problem and problem.data.keeps_batches:
        raise ValueError("This model's rows affect each other, so they cannot be spread by Shard. Pass them whole.")
    return problem and problem.data


class _ShardInfo(NamedTuple):
    """What a rank tells the others about its rows: their column names, their number if known, and a checksum."""

    rank: int
    columns: tuple[str, ...] | None
    rows: int | None
    checksum: int


def _gather_shard_info(local: Data | None, communicator: Communicator) -> list[_ShardInfo]:
    """Return a description of each shard that has rows, in the order of the ranks."""
    info = None
    if local is not None:
        rows = local.rows if local.in_memory else None
        checksum = crc32(*local.first.take(slice(1000)).tensors)  # enough to notice that all ranks have the same rows
        info = _ShardInfo(communicator.rank, local.columns, rows, checksum)
    shards = [shard for shard in communicator.all_gather(info) if shard is not None]
    if not shards:
        raise NoRowsError("Every shard is empty, so there are no rows. Pass at least one example on some rank.")
    if len(shards) > 1 and len({(shard.rows, shard.checksum) for shard in shards}) == 1:
        warn("Every rank passed the same rows, which counts each of them several times. Give each rank its own part.")
    return shards


def _common_columns(shards: list[_ShardInfo]) -> tuple[str, ...] | None:
    """Return the column names, which must be the same in every shard that has any."""
    named = [shard for shard in shards if shard.columns]
    if not named:
        return shards[0].columns
    first, *others = named
    for other in others:
        if other.columns != first.columns:
            raise ValueError(
                f"Rank {first.rank} has the columns {first.columns}, but rank {other.rank} has {other.columns}. "
                "Pass the same columns in the same order."
            )
    return first.columns


def _check_same_outputs(problem: Problem, communicator: Communicator) -> None:
    """Compare the ranks' results on the example batch, which shows differences in code that no checksum covers."""
    output = problem.example_output
    log_prob = terms_of(problem.model.likelihood, problem.example_batch.y).log_prob(output).nan_to_num(0, 0, 0)
    outputs, log_probs = zip(*communicator.all_gather((output, log_prob)))
    for what, values in (("network's outputs", outputs), ("likelihood", log_probs)):
        if ranks := [rank for rank, value in enumerate(values) if differ(values[0], value)]:
            raise _different_models_error(what, ranks)


def _sharded_problem(model: Model, source: Any, communicator: Communicator) -> Problem:
    """Build the problem on a few rows that all ranks share, and then give it the rows of all ranks."""
    local = _local_data(model, source)
    shards = _gather_shard_info(local, communicator)
    sender = shards[0].rank
    example = None
    if local is not None and communicator.rank == sender:
        example = local.first.take(slice(SHARED_ROWS))
    example = communicator.all_gather(example)[sender]
    problem = Problem(model, example, _common_columns(shards))
    _check_same_outputs(problem, communicator)
    problem.data = ShardedData(communicator, local, problem.data.example_rows(SHARED_ROWS))
    return problem
