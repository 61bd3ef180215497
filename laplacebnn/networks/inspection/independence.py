"""The check that each row's output depends on that row alone. Batches are cut and joined freely, which relies on it."""

from contextlib import suppress

import torch
from torch import Tensor

from laplacebnn.core.checks import differ
from laplacebnn.core.memory import batch_rows
from laplacebnn.data.inputs import RAGGED_REMEDY, Inputs, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.networks.formula import FormulaNetwork
from laplacebnn.networks.inspection.module_checks import quantised_hint
from laplacebnn.networks.inspection.tracing import EXAMPLE_ROWS, example_rows
from laplacebnn.networks.network import Network, without_zero_parameters


def sample_size(network: Network, row_numel: int) -> int:
    """Return how many rows to take for the checks of a network that needs `row_numel` numbers for each."""
    if not network.has_user_classes:
        return EXAMPLE_ROWS
    # Neighbours are sought among at most a quarter of a batch.
    return max(EXAMPLE_ROWS, min(512, batch_rows(4 * row_numel, network.device)))


def check_rows_independent(network: Network, weights: Tensor, x: Inputs) -> None:
    """Refuse a network whose output for a row of `x` changes with the rest of the batch, or from call to call."""
    if isinstance(network, FormulaNetwork):  # it has been tried on all its rows
        return
    first = example_rows(x)
    with torch.no_grad(), network.use_weights(without_zero_parameters(network, weights)):
        mixes = _outputs_change(network, first, [1, 2])
        if not mixes and all((tensor == tensor[:1]).all() for tensor in tensors_of(first)):
            # An average over equal rows shows nothing, so make up another row.
            with suppress(Exception):  # a network may refuse that row in any way
                mixes = _outputs_change(network, map_inputs(_with_first_row_halved, first), [1, 2])
        # torch's own layers mix all rows or none. The user's code may join only a few, or sort them.
        if not mixes and network.has_user_classes:
            x = x if count_rows(x) > EXAMPLE_ROWS else first
            pairs = _likely_neighbours(x)
            # Run one row of each pair, in reverse order. The two that repeat have a neighbour even if no other has.
            chosen = [*reversed(range(pairs.shape[1])), 0, pairs.shape[1] - 1]
            mixes = _outputs_change(network, take_rows(x, pairs.flatten()), chosen)
    if mixes:
        raise ValueError(
            "A row's output changes from call to call, or with the rest of its batch, even in eval mode. "
            "Remove the randomness or the batch statistics, and put rows first (batch_first=True). "
            + (quantised_hint(network.module).strip() or f"Points that exchange messages are a graph. {RAGGED_REMEDY}")
        )


def _outputs_change(network: Network, x: Inputs, chosen: list[int]) -> bool:
    """Return whether the chosen rows of `x` have other outputs when they run without the rest."""
    output = network.run(x).nan_to_num(0, 0, 0)
    again = network.run(take_rows(x, chosen)).nan_to_num(0, 0, 0)
    return again.shape[1:] != output.shape[1:] or differ(output[chosen], again)


def _likely_neighbours(x: Inputs) -> Tensor:
    """Return the indices [2, pairs] of the closest distinct rows of `x`, and of consecutive rows all through it."""
    rows = count_rows(x)
    count = max(1, min(8, rows // 4))
    table = torch.cat([tensor.reshape(rows, -1).float() for tensor in tensors_of(x)], 1)
    distances = torch.pdist(table)
    closest = distances.where(distances > 0, torch.inf).topk(count, largest=False).indices
    near = torch.triu_indices(rows, rows, 1, device=table.device)[:, closest]
    starts = torch.linspace(0, rows - 2, count, device=table.device).long()
    return torch.cat([near, torch.stack([starts, starts + 1])], 1)


def _with_first_row_halved(tensor: Tensor) -> Tensor:
    """Return a copy whose first row is halved. That keeps signs, and indices stay in range."""
    changed = tensor.clone()
    changed[0] = tensor[0] / 2 if tensor.is_floating_point() else (tensor[0] + 1) // 2
    return changed
