"""The names under which a saved state holds the tensors of a variational module."""

from collections.abc import Mapping

from torch import Tensor

#: The parts of a `state_dict` key that have another name in a saved state.
_SAVED_NAMES = {"whitening": "frame", "loc": "centre", "scale": "root", "shift_and_rho": "moves"}
_MODULE_NAMES = {saved: name for name, saved in _SAVED_NAMES.items()}


def to_saved_names(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a module's `state_dict` with the keys that a saved state uses."""
    return _rename(state_dict, _SAVED_NAMES)


def from_saved_names(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return saved tensors with the keys that `load_state_dict` expects."""
    return _rename(saved, _MODULE_NAMES)


def _rename(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in tensors.items():
        parts = [names.get(part, part) for part in key.split(".")]
        renamed[".".join(parts)] = tensor
    return renamed
