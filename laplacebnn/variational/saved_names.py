"""The names under which a saved state holds the tensors of a variational module."""

from collections.abc import Mapping

import torch
from torch import Tensor

#: The parts of a `state_dict` key that have another name in a saved state.
_SAVED_NAMES = {"whitening": "frame", "loc": "centre", "scale": "root", "shift_and_rho": "moves"}
_MODULE_NAMES = {saved: name for name, saved in _SAVED_NAMES.items()}


def to_saved_names(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a module's `state_dict` with the keys that a saved state uses.

    A saved whitening also has a "reach", which multiplies the shift of q's mean. It is written as 1.
    """
    locs = {key: loc for key, loc in state_dict.items() if key.endswith(".loc")}
    reaches = {key.removesuffix("loc") + "reach": torch.ones_like(loc) for key, loc in locs.items()}
    return _rename({**state_dict, **reaches}, _SAVED_NAMES)


def from_saved_names(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return saved tensors with the keys that `load_state_dict` expects, and with the reach folded into the shift."""
    tensors = _rename(saved, _MODULE_NAMES)
    for key in tensors.keys() & {"shift_and_rho", "flow.shift_and_rho", "offsets"}:
        reach = tensors["whitening.reach"]
        tensors[key] = tensors[key].detach().clone()
        shifts = tensors[key][:, : len(reach)] if key == "offsets" else tensors[key][0]
        shifts *= reach
    return {key: tensor for key, tensor in tensors.items() if not key.endswith(".reach")}


def _rename(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in tensors.items():
        parts = [names.get(part, part) for part in key.split(".")]
        renamed[".".join(parts)] = tensor
    return renamed
