"""`save` and `load`: one safetensors file that holds a result's state, without pickle."""

import json
import math
import os
import re
import zlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from laplacebnn.core.devices import CPU, check_device
from laplacebnn.core.errors import check_choice
from laplacebnn.core.random import seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.files import replacing
from laplacebnn.core.saving.serialize import (
    OPTION_CLASSES,
    VERSION,
    PickleOnly,
    Stateful,
    check_version,
    crc32,
    is_option,
    keeping_rows,
    option_fields,
    restore,
)
from laplacebnn.model.base import BaseModel

FORMAT = "laplacebnn"
#: An array of labels may give each this many bytes, however short they are.
LABEL_PADDING_BYTES = 2**16
#: The result in a file up to this size is tried out as it loads. A larger one's curvature is slow to factorise.
LARGEST_TRIED_BYTES = 4 * 2**20


def save(result: Any, path: str | os.PathLike, rows: bool = False) -> None:
    """Write the result of a fit to one safetensors file, which holds no code and needs no pickle.

    A file at `path` is replaced only once the new one is whole, so a save that fails leaves the earlier file.

    Parameters
    ----------
    result : posterior, fitted estimator, fitted VAE or LDA
    path : str or path
        Its folder must exist. A link is followed. A folder, a pipe or a device is refused.
    rows : bool
        Keep the training rows that a Laplace posterior holds: up to 64 KiB of them, which guard `update`, and in the
        dual form all the inputs. By default the file has no training input or target.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, 2 * x + 0.1 * (50 * x).sin()))
    >>> lb.save(post, "line.safetensors")
    >>> torch.equal(lb.load("line.safetensors").predictive(x).std, post.predictive(x).std)
    True
    """
    if isinstance(result, str | os.PathLike):
        raise TypeError("The path comes second, as in save(posterior, path).")
    if not isinstance(result, Stateful) or not result.can_be_saved():
        raise TypeError(
            f"save takes the result of a fit, or one of our fitted estimators, not a {type(result).__name__}. "
            "Keep anything else with pickle or joblib.dump. Of a scikit-learn Pipeline, save takes only the last "
            "step, pipeline[-1], which then needs its inputs transformed."
        )
    check_choice("rows", rows, (True, False))
    with differentiable(), keeping_rows(rows):
        write_state(result.to_state(), path)


def load(
    path: str | os.PathLike,
    *,
    net: nn.Module | None = None,
    likelihood: Any = None,
    density: Any = None,
    base: Any = None,
    encoder: nn.Module | None = None,
    decoder: nn.Module | None = None,
    prior: Any = None,
    function: Any = None,
) -> Any:
    """Read what `save` wrote. No code is run from the file, so your own code is passed back, and is not changed.

    Parameters
    ----------
    path : str or path
        A file that is truncated, corrupt, foreign or of a newer format raises a ValueError.
    net : torch.nn.Module, optional
        A network that `mlp` does not build. Its weights come from the file. The result is on its device, or the CPU.
        For a `mix`, this and the arguments below serve all its members, or are lists with an entry for each.
    likelihood, density : optional
        Your own `Likelihood`, or the `Density`.
    function : callable, optional
        A curve's function. Its priors come from the file.
    base, encoder, decoder : optional
        A flow's base that is not one of our posteriors, or a VAE's own modules.
    prior : optional
        The prior of likelihood-free VI, or a model's `Prior` if it names a distribution that is not torch's.

    Returns
    -------
    posterior, fitted estimator, fitted VAE or LDA
        An object of the class that was saved, which gives the same answers.

    Examples
    --------
    >>> target = lb.Density(lambda z: -(z - 3).square().sum(1) / 2, 2)
    >>> lb.save(lb.fit(target), "normal.safetensors")
    >>> lb.load("normal.safetensors", density=target).mode.round().tolist()
    [3.0, 3.0]
    """
    modules = {"net": net, "encoder": encoder, "decoder": decoder}
    for keyword, module in modules.items():
        if not all(isinstance(own, nn.Module | None) for own in _as_list(module)):
            raise TypeError(f"{keyword}= must be a torch.nn.Module, not a {type(module).__name__}.")
    others = {"likelihood": likelihood, "density": density, "base": base, "prior": prior, "function": function}
    path = Path(path).expanduser()
    device = _device_of(density, *_as_list(net), encoder, decoder)
    check_device(device)
    # Building a module draws weights, which must not move the user's generator.
    with differentiable(), seeded(0, device):
        try:
            result = restore(read_state(path, device), modules | others)
            if path.stat().st_size <= LARGEST_TRIED_BYTES:
                repr(result)  # The summary uses the entries that rebuilding only stores.
        except (KeyError, IndexError) as error:
            raise ValueError(f"{path} is not a valid laplacebnn file: it has no entry or class {error}.") from error
        except (ValueError, OSError, ImportError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a wrong entry can fail in any way
            raise ValueError(
                f"{path} is not a valid laplacebnn file, or not of the code that was passed: {error!r:.300}"
            ) from error
    if not result.can_be_saved():
        raise ValueError(f"{path} is not a valid laplacebnn file: it holds no result of a fit.")
    return result


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _device_of(*user_objects: Any) -> torch.device:
    """Return the device of the first of the user's objects that has one, or else the CPU."""
    for value in user_objects:
        if isinstance(value, BaseModel):
            return value.device
        if isinstance(value, nn.Module):
            for parameter in value.parameters():
                return parameter.device
    return CPU


def write_state(state: Any, path: str | os.PathLike) -> None:
    """Write a state. The file at `path` is replaced only once the new one is whole and on the disk."""
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(_encode(state, tensors), separators=(",", ":"))
    metadata = {"format": FORMAT, "version": str(VERSION), "tree": tree, "crc32": _checksum(tree, tensors)}
    with replacing(path) as temporary:
        try:
            save_file(tensors, temporary, metadata)
        except SafetensorError as error:
            # safetensors gives the system's error number only in its message.
            found = re.search(r"(?:os error|code:) (\d+)", str(error))
            if found is None:
                raise OSError(f"{path} could not be written: {error}") from error
            raise OSError(int(found[1]), os.strerror(int(found[1])), os.fspath(path)) from error


def read_state(path: str | os.PathLike, device: torch.device) -> Any:
    """Read a state, with its tensors on `device`."""
    path = Path(path).expanduser()
    path.open("rb").close()  # for the usual errors about a missing file or a folder
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT or not metadata.get("version", "").isdecimal():
                raise ValueError(f"{path} is a safetensors file, but not one that laplacebnn saved.")
            check_version(int(metadata["version"]), path)
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a safetensors file from lb.save ({error}).") from error
    if metadata.get("crc32") != _checksum(metadata.get("tree", ""), tensors):
        raise ValueError(f"{path} is corrupt: its checksum does not match. Copy or save it again.")
    tensors = {key: tensor.to(device) for key, tensor in tensors.items()}
    return json.loads(metadata["tree"], object_hook=partial(_decode, tensors))


def _checksum(tree: str, tensors: dict[str, Tensor]) -> str:
    return f"{crc32(*(tensors[key] for key in sorted(tensors)), start=zlib.crc32(tree.encode())):08x}"


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON data, and add its tensors to `tensors`.

    Every JSON object in the result is a tag, so no key of the user's can be taken for one.
    """
    if isinstance(value, Tensor):
        # The order of the axes in memory decides the rounding of products, so it is kept.
        axes = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
        key = str(len(tensors))
        tensors[key] = value.detach().permute(axes).cpu().clone(memory_format=torch.contiguous_format)
        return {"tensor": key, "axes": axes}
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "bif":
            return {"array": _encode(torch.tensor(np.ascontiguousarray(value), device="cpu"), tensors)}
        plain = value.astype(np.int64) if value.dtype.kind in "mM" else value
        return {"items": _encode(plain.tolist(), tensors), "dtype": value.dtype.str}
    if isinstance(value, np.generic):
        return _encode(value.item(), tensors)
    if is_option(value):
        return {"class": type(value).__name__, "fields": _encode(option_fields(value), tensors)}
    if isinstance(value, Mapping):
        kept = [(key, item) for key, item in value.items() if not isinstance(item, PickleOnly)]
        return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in kept]}
    if isinstance(value, list | tuple):
        items = [_encode(item, tensors) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"A value of type {type(value).__name__} cannot be saved, since files hold no code.")


def _decode(tensors: dict[str, Tensor], tag: dict[str, Any]) -> Any:
    """Return the value that one JSON object stands for. Its own entries are decoded already."""
    match tag:
        case {"tensor": key, "axes": axes}:
            return tensors[key].permute(sorted(range(len(axes)), key=axes.__getitem__))
        case {"array": tensor}:
            return tensor.cpu().numpy()
        case {"items": items, "dtype": dtype}:
            if np.dtype(dtype).itemsize > max(LABEL_PADDING_BYTES, 4 * len(str(items))):
                raise ValueError(f"The file claims labels of type {dtype}, far wider than those that it holds.")
            return np.array(items, dtype=dtype)
        case {"class": name, "fields": fields}:
            return OPTION_CLASSES[name](**fields)
        case {"dict": pairs}:
            return dict(pairs)
        case {"tuple": items}:
            return tuple(items)
    return float(tag["float"])
