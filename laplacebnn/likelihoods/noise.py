"""The base class of the likelihoods that have a noise precision beta."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.errors import positive_values
from laplacebnn.likelihoods.base import Likelihood, match_axes


@dataclass(frozen=True)
class NoiseLikelihood(Likelihood):
    """Additive noise of precision beta: one for all outputs, or one for each."""

    beta: Any = 10.0
    elementwise = True
    has_beta = True

    def __post_init__(self) -> None:
        beta = positive_values("beta", self.beta)
        if isinstance(beta, tuple) and len(beta) == 1:
            beta = beta[0]
        object.__setattr__(self, "beta", beta)

    @property
    def n_betas(self) -> int:
        return len(self.beta) if isinstance(self.beta, tuple) else 1

    def with_beta(self, beta: Any) -> Self:
        return replace(self, beta=beta)

    def betas(self, device: torch.device) -> Tensor:
        return torch.tensor(self.beta, dtype=torch.float64, device=device).reshape(-1)

    def beta_like(self, tensor: Tensor) -> Tensor:
        """Return beta with the dtype and device of `tensor`, ready to broadcast over outputs."""
        if self.n_betas == 1:
            return tensor.new_full((), self.beta)  # a copy from the host would wait for the device
        return tensor.new_tensor(self.beta)

    def bind(self, output: Tensor, y: Tensor) -> Likelihood:
        if self.n_betas not in (1, output.shape[-1]):
            raise ValueError(
                f"beta has {self.n_betas} values, but the network has {output.shape[-1]} outputs. "
                "Give one beta, or one per output."
            )
        return self

    def target_shape(self, output: Tensor) -> torch.Size:
        return output.shape

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return match_axes(y, output.shape).to(output.dtype)
