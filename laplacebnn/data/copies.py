"""Finding the rows that are exact copies of others."""

import numpy as np
import torch
from torch import Tensor

from laplacebnn.data.targets import Targets


def merge(x: Tensor, y: Targets) -> tuple[Tensor, Tensor, bool]:
    """Return the first row [M] with each distinct (x, y), which of the M each row equals, and `has_replicates`.

    The order depends only on x [N, D], and on the order of the rows that share an x. Equal rows are replicates, which
    arose by chance, if a tenth of all rows repeat another's inputs with other targets. All tensors are on the CPU.
    """
    inputs = _codes(x)[1]
    known = [f for name, f in y.entrywise().options.items() if name != "weight"]
    parts = [tensor.reshape(len(x), -1).double() for tensor in (inputs, y.values, y.entry_weights > 0, *known)]
    first, codes = _codes(torch.cat(parts, 1))
    order = np.lexsort((first.numpy(), inputs[first].numpy()))
    rank = torch.from_numpy(order).argsort()
    is_replicated = inputs[first].bincount()[inputs] > 1
    weight = y.row_weights
    return first[order], rank[codes], bool(weight[is_replicated].sum() > 0.1 * weight.sum())


def _codes(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first [M] of each distinct row, and which of the M each row equals."""
    array = np.ascontiguousarray((table + 0.0).numpy())  # so that -0.0 has the bytes of 0.0
    as_bytes = array.view(np.dtype((np.void, array.itemsize * array.shape[1])))[:, 0]
    _, first, codes = np.unique(as_bytes, return_index=True, return_inverse=True)
    return torch.from_numpy(first), torch.from_numpy(codes)
