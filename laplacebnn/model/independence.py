"""The check that each row's output depends on that row alone. Batches are cut and joined freely, which relies on it."""

from contextlib import suppress

import torch
from torch import Tensor

from laplacebnn.core.checks import differ, fixed_noise
from laplacebnn.core.memory import batch_rows
from laplacebnn.data.inputs import RAGGED_REMEDY, Inputs, count_rows, map_inputs, take_rows, tensors_of
from laplacebnn.model.network import Network, has_user_classes, without_zero_parameters
from laplacebnn.model.tracing import EXAMPLE_ROWS, example_rows

#: The most rows on which a network is checked. Their number is also held to a quarter of a batch.
MAX_SAMPLE_ROWS = 512


def sample_size(network: Network, row_numel: int) -> int:
    """Return on how many rows to check a network that takes `row_numel` numbers for each.

    torch's own layers mix either all rows or none. The user's code may join only a few, such as near neighbours.
    """
    if not has_user_classes(network.module):
        return EXAMPLE_ROWS
    return max(EXAMPLE_ROWS, min(MAX_SAMPLE_ROWS, batch_rows(4 * row_numel, network.device)))


def check_rows_independent(network: Network, weights: Tensor, x: Inputs) -> None:
    """Refuse a network whose output for a row of `x` changes with the rest of the batch, or from call to call."""
    if count_rows(x) < EXAMPLE_ROWS:
        x = example_rows(x)
    with torch.no_grad(), network.use_weights(without_zero_parameters(network, weights)):
        mixes = _mixes_rows(network, x)
        if not mixes and all((tensor == tensor[:1]).all() for tensor in tensors_of(x)):
            # An average over equal rows shows nothing, so make up another row.
            with suppress(Exception):  # a network may refuse that row in any way
                mixes = _mixes_rows(network, map_inputs(_with_first_row_halved, x))
    if mixes:
        raise ValueError(
            "A row's output changes from call to call, or with the rest of its batch, even in eval mode. "
            "Remove the randomness or the batch statistics, and put rows first (batch_first=True). "
            f"Points that exchange messages belong in one row. {RAGGED_REMEDY}"
        )


def _mixes_rows(network: Network, x: Inputs) -> bool:
    """Return whether the outputs change when the rows of `x` are run again in other company."""
    rows = count_rows(x)
    output = network.run(x).nan_to_num(0, 0, 0)
    # Two rows alone are far from any statistic of the whole batch.
    selections = [[1, 2]]
    if has_user_classes(network.module):
        # Shuffle the rows, drop a third and repeat a third. A row that has no near neighbour gets one in its copy.
        shuffled = fixed_noise(output, rows).argsort().tolist()
        selections.append([shuffled[2 * position // 3] for position in range(rows)])
    for chosen in selections:
        again = network.run(take_rows(x, chosen)).nan_to_num(0, 0, 0)
        # Rounding errors follow the size of all the outputs, not just of the chosen ones.
        if again.shape[1:] != output.shape[1:] or differ(
            torch.cat([output[chosen], output]), torch.cat([again, output])
        ):
            return True
    return False


def _with_first_row_halved(tensor: Tensor) -> Tensor:
    """Return a copy whose first row is halved. That keeps signs, and indices stay in range."""
    changed = tensor.clone()
    changed[0] = tensor[0] / 2 if tensor.is_floating_point() else (tensor[0] + 1) // 2
    return changed
