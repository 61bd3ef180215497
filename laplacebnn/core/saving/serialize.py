"""The saved state of an object, which both files and pickles hold.

A state is a tree of dicts, lists, tuples, numbers, strings, tensors, arrays and option objects. It names no
internal class, so the code can change without breaking what users have saved.
"""

import copy
import dataclasses
import importlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from laplacebnn.core.devices import CPU
from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving import legacy

#: The user's own objects, by the keyword of `load` through which they are passed back.
UserCode: TypeAlias = Mapping[str, Any]
State: TypeAlias = dict[str, Any]

#: The version of the state's layout. docs/storage.md describes it.
VERSION = 3

#: The only classes that a state can name. `loadable_option` and `Stateful` fill these tables.
OPTION_CLASSES: dict[str, type] = {}
_RESULT_CLASSES: dict[str, type["Stateful"]] = {}
#: These need scikit-learn or numba, so their modules are imported only when a state names them.
_IMPORTED_ON_DEMAND = {
    "BayesianMLPRegressor": "laplacebnn.estimators.supervised",
    "BayesianMLPClassifier": "laplacebnn.estimators.supervised",
    "LDA": "laplacebnn.variational.topics.lda",
}
#: The metadata of an option's field that a state holds only where it is not the default, so that its layout stays.
SAVED_IF_SET = {"saved": "if set"}
_OPTION_TAG = "laplacebnn option"

T = TypeVar("T")


def loadable_option(option_class: type[T]) -> type[T]:
    """Allow this dataclass in a state. It is saved as its name and its fields, and rebuilt by its constructor."""
    OPTION_CLASSES[option_class.__name__] = option_class
    return option_class


def is_option(value: Any) -> bool:
    """Return whether `value` is one of the library's option objects. A user's subclass of one is not."""
    return OPTION_CLASSES.get(type(value).__name__) is type(value)


def option_fields(option: Any) -> dict[str, Any]:
    """Return the arguments with which its constructor rebuilds an option object."""
    fields = {}
    for entry in dataclasses.fields(option):
        value = getattr(option, entry.name)
        if entry.metadata != SAVED_IF_SET or value != entry.default:
            fields[entry.name] = value
    return fields


@dataclass(frozen=True)
class PickleOnly:
    """Marks an entry of a state's dict that a pickle keeps and a file leaves out, such as the user's network."""

    value: Any


_KEEPS_ROWS = ContextVar("keeps_rows", default=False)


@contextmanager
def keeping_rows(rows: bool = True) -> Iterator[None]:
    """Let each `to_state` that is called in the block keep training rows. Outside one, none may."""
    token = _KEEPS_ROWS.set(rows)
    try:
        yield
    finally:
        _KEEPS_ROWS.reset(token)


def keeps_rows() -> bool:
    """Return whether the state that is being written may hold training inputs or targets."""
    return _KEEPS_ROWS.get()


def user_object(state: State, user_code: UserCode, keyword: str, description: str) -> Any:
    """Return the user's object that was passed to `load` as `keyword`, or else a pickle's entry of the same name."""
    for source in (user_code, state):
        if source.get(keyword) is not None:
            return source[keyword]
    raise ValueError(f"This file needs your own code, which files do not hold. Pass {description} as {keyword}=.")


def check_claimed_size(numel: float, tensors: Mapping[str, Tensor]) -> None:
    """Refuse to build a module of at least `numel` numbers if the saved `tensors` that are to fill it hold fewer."""
    if numel > sum(tensor.numel() for tensor in tensors.values()):
        raise ValueError(f"The saved state is not valid: it claims {numel:,} numbers, which its tensors do not hold.")


def load_weights(module: nn.Module, state_dict: Mapping[str, Any], keyword: str) -> nn.Module:
    """Load `state_dict` into `module` and return it. If they do not match, the error blames `load`'s `keyword`."""
    try:
        module.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ValueError(f"{keyword}= is not the network that was saved. {error}") from error
    return module


class Stateful(ABC):
    """An object that is saved and pickled as its state. Copying it does not go through the state.

    A subclass sets `kind`, and writes `to_state` and `from_state` so that `from_state(to_state(), user_code)` gives
    the same answers as the original. Files outlive releases, so `from_state` must go on reading every earlier layout.
    """

    #: Its name in a state. A class of the library that sets it can be loaded.
    kind: ClassVar[str]

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "kind" in vars(cls) and cls.__module__.startswith("laplacebnn."):
            _RESULT_CLASSES[cls.kind] = cls

    def to_state(self) -> State:
        """Return everything that `from_state` needs. A subclass adds its entries to its parent's.

        Returns
        -------
        dict
            A tree of dicts, lists, tuples, numbers, strings, tensors, arrays and objects marked `loadable_option`.
            The user's own code is wrapped in `PickleOnly`. The entry "kind" tells `restore` the class.
            It holds no training input or target unless `keeps_rows()`.
        """
        return {"kind": self.kind}

    @classmethod
    @abstractmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        """Rebuild the object.

        Parameters
        ----------
        state : dict
            What `to_state` returned, in this release or an earlier one. A file's state lacks the `PickleOnly` entries.
        user_code : mapping
            The user's objects, by the keyword of `load`. `user_object` finds one here or in the state.
        """

    def can_be_saved(self) -> bool:
        """Return whether `save` takes this object. Files are for the results of fits."""
        return True

    def __getstate__(self) -> dict[str, Any]:
        with differentiable():
            return {"laplacebnn_format": VERSION, "state": _tag_options(self.to_state())}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        # Building a module draws weights, which must not move the user's generator.
        with differentiable(), seeded(0, CPU):
            if "laplacebnn_format" in pickled:
                check_version(pickled["laplacebnn_format"], "This pickle")
                state = pickled["state"]
            else:
                with keeping_rows():
                    state = _tag_options(legacy.upgrade(self.kind, pickled))
            attributes = pickled if state is None else vars(self.from_state(_untag_options(state), {}))
        vars(self).update(attributes)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = object.__new__(type(self))
        memo[id(self)] = duplicate
        vars(duplicate).update(copy.deepcopy(vars(self), memo))
        return duplicate


def restore(state: State, user_code: UserCode) -> Any:
    """Rebuild an object of whatever kind its state names."""
    # Format 1 did not always name the kind of a model.
    kind = state.get("kind", "density" if "dim" in state else "model")
    if kind in _IMPORTED_ON_DEMAND:
        importlib.import_module(_IMPORTED_ON_DEMAND[kind])
    return _RESULT_CLASSES[kind].from_state(state, user_code)


def check_version(version: int, source: object) -> None:
    """Refuse a state that a later release wrote."""
    if version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, which is newer than this release's {VERSION}. Upgrade laplacebnn."
        )


def _map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to the items of a plain dict, list or tuple. Return anything else as it is."""
    if type(value) is dict:
        return {key: function(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(function, value))
    return value


def _tag_options(value: Any) -> Any:
    """Replace each option object by a tuple of a tag, its name and its fields, so that pickle names no module."""
    if isinstance(value, PickleOnly):
        return _tag_options(value.value)
    if is_option(value):
        return (_OPTION_TAG, type(value).__name__, _tag_options(option_fields(value)))
    return _map_items(_tag_options, value)


def _untag_options(value: Any) -> Any:
    if type(value) is tuple and len(value) == 3 and isinstance(value[0], str) and value[0] == _OPTION_TAG:
        return OPTION_CLASSES[value[1]](**_untag_options(value[2]))
    return _map_items(_untag_options, value)


def matches_saved(saved: Tensor, found: Tensor | None) -> bool:
    """Return whether the user's code gave the values that were saved, to the rounding of another device."""
    if found is None or found.shape != saved.shape:
        return False
    relative = 1e-8 if saved.dtype == torch.float64 else 5e-3
    tolerance = relative * float(saved.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found.to(saved), saved, rtol=0, atol=tolerance, equal_nan=True)


def crc32(*tensors: Tensor, start: int = 0) -> int:
    """Return the CRC-32 of the tensors' bytes in row-major order, continuing from the checksum `start`."""
    checksum = start
    for tensor in tensors:
        if tensor.numel():
            # A fresh copy, since a view with a stride of 0 cannot be read as bytes.
            flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
