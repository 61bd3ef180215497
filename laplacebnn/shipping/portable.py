"""Rewrites of the operators that vmap or ONNX lacks, or that onnxruntime has only in float32."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

aten = torch.ops.aten


def _solve_triangular(matrix: Tensor, b: Tensor, *, upper: bool, left: bool = True) -> Tensor:
    # Pivoting leaves an upper triangle as it is, so this is as exact as substitution.
    inverse = matrix.triu().inverse() if upper else matrix.mT.triu().inverse().mT
    return inverse @ b if left else b @ inverse


def _search_sorted(knots: Tensor, values: Tensor, *, right: bool = False) -> Tensor:
    knots, values = knots[..., None, :], values[..., None]
    return (knots <= values if right else knots < values).sum(-1)


def _erf(x: Tensor) -> Tensor:
    """By a polynomial in t = (3 - |x|) / (3 + |x|) for exp(x^2) erfc(x), to 1e-14."""
    if x.dtype != torch.float64:
        return NotImplemented
    series = np.polynomial.chebyshev.chebinterpolate(lambda t: special.erfcx(3 * (1 - t) / (1 + t)), 22)
    t = (3 - x.abs()) / (3 + x.abs())
    scaled = 0 * t
    for coefficient in x.new_tensor(np.polynomial.chebyshev.cheb2poly(series)).flip(0):
        scaled = scaled * t + coefficient
    return x.sign() * (1 - scaled * (-x * x).exp())


def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return x * (1 + (x / 2**0.5).erf()) / 2 if approximate == "none" else NotImplemented


def _gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    slope = (1 + (x / 2**0.5).erf()) / 2 + x * (-x * x / 2).exp() / math.tau**0.5
    return gradient * slope if approximate == "none" else NotImplemented


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return x.where(beta * x > threshold, (beta * x).exp().log1p() / beta)


def _elu(x: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Tensor:
    return scale * x.where(x > 0, alpha * (input_scale * x).expm1())


def _put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    mask, *others = indices
    is_fill = mask is not None and mask.dtype == torch.bool and mask.shape == x.shape and values.ndim == 0
    return values.where(mask, x) if is_fill and not (others or accumulate) else NotImplemented


def _filled(like: Tensor, size: Any, value: float, *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """Return a constant that no longer seems to depend on the tensor that it was made from."""
    return torch.full(size, value, dtype=dtype or like.dtype, device=like.device)


PORTABLE: dict[Any, Callable[..., Any]] = {
    aten.linalg_solve_triangular.default: _solve_triangular,
    aten.searchsorted.Tensor: _search_sorted,
    aten.hypot.default: lambda a, b: (a * a + b * b).sqrt(),
    aten.cos.default: lambda angle: (angle + math.pi / 2).sin(),
    aten.erf.default: _erf,
    aten.gelu.default: _gelu,
    aten.gelu_backward.default: _gelu_backward,
    aten.softplus.default: _softplus,
    aten.elu.default: _elu,
    aten.silu_backward.default: lambda gradient, x: gradient * x.sigmoid() * (1 + x * (-x).sigmoid()),
    aten.index_put.default: _put,
    aten.masked_fill.Tensor: lambda x, mask, value: value.to(x).where(mask, x),
    aten.copy.default: lambda x, source: source.to(x).expand(x.shape).contiguous(),
    aten.new_full.default: _filled,
    aten.full_like.default: lambda x, value, **options: _filled(x, x.shape, value, **options),
}
