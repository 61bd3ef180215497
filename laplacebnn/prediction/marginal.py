"""ln of a likelihood averaged over Gaussian outputs, also where it is far narrower than they are.

Points spread over the outputs' Gaussian would miss such a peak, so they are placed where the product has its mass.
"""

import math

import torch
from torch import Tensor

from laplacebnn.likelihoods.base import Likelihood

#: The longest step of the search for the peak, in standard deviations of the outputs.
REACH = 4.0
SEARCH_STEPS = 50


class Integrand:
    """p(y | centre + root z) N(z) for each row of `centre` [n, ...], `root` [n, D, D] and `y`."""

    def __init__(self, likelihood: Likelihood, centre: Tensor, root: Tensor, y: Tensor) -> None:
        self._likelihood, self._centre, self._root, self._y = likelihood, centre, root, y

    def _outputs(self, z: Tensor) -> Tensor:
        return self._centre + torch.einsum("nij,snj->sni", self._root, z).reshape(len(z), *self._centre.shape)

    def _log(self, z: Tensor) -> Tensor:
        """At points [S, n, D]."""
        y = self._y.expand(len(z), *self._y.shape).flatten(0, 1)
        return self._likelihood.log_prob(self._outputs(z).flatten(0, 1), y).view(len(z), -1) + _log_normal(z)

    @torch.no_grad()
    def _peak(self) -> tuple[Tensor, Tensor]:
        """The highest point [n, D], by Fisher scoring, and the lower factor of the curvature there."""
        root, rows = self._root, torch.arange(len(self._root), device=self._root.device)
        z, eye = torch.zeros_like(root[:, 0]), torch.eye(root.shape[1], device=root.device).to(root)
        lengths = root.new_tensor([0, *(0.5**power for power in range(16))])[:, None, None]
        for _ in range(SEARCH_STEPS):
            with torch.enable_grad():
                leaf = z.clone().requires_grad_()
                slope = torch.autograd.grad(self._log(leaf[None]).sum(), leaf)[0]
            bend = (self._likelihood.root(self._outputs(z[None])[0], self._y).dense() @ root).nan_to_num(0, 0, 0)
            # By QR, since the identity would be lost in rounding beside a large bend'bend.
            lower = torch.linalg.qr(torch.cat([bend, eye.expand_as(root)], 1), mode="r").R.mT
            step = torch.cholesky_solve(slope[..., None], lower)[..., 0].nan_to_num(0, 0, 0)
            trials = z + lengths * step / (step.norm(dim=1, keepdim=True) / REACH).clamp(min=1)
            heights = self._log(trials).nan_to_num(-math.inf)
            height, best = heights.max(0)
            z = trials[best, rows]
            if not (height - heights[0] > 1e-4).any():
                break
        return z, lower

    def log_integral(self, noise: Tensor) -> Tensor:
        """[n], from evenly spread standard normal points [S, D]."""
        (peak, lower), count = self._peak(), len(noise)
        if noise.shape[1] == 1:
            # The trapezoid rule, on a grid that is finest at the peak and spans the whole Gaussian.
            width = 1 / lower[:, 0].abs()
            end = ((peak.abs() + 10) / width).asinh()
            t = torch.linspace(-1, 1, count, device=end.device).to(end)[:, None, None] * end
            spacing = width * t.cosh() * 2 * end / (count - 1)
            return (self._log(peak + width * t.sinh()) + spacing[..., 0].log()).logsumexp(0)
        # Importance sampling. A quarter of the points follow the Gaussian, which bounds the weights.
        wide, narrow = noise.view(2, -1, noise.shape[1]).tensor_split([count // 8], 1)
        near = peak + torch.linalg.solve_triangular(lower.mT, narrow.flatten(0, 1).T, upper=True).permute(2, 0, 1)
        z = torch.cat([wide.flatten(0, 1)[:, None].expand(-1, len(peak), -1), near])
        log_det = lower.diagonal(dim1=1, dim2=2).abs().log().sum(1)
        at_peak = _log_normal(torch.einsum("nji,snj->sni", lower, z - peak)) + log_det
        density = torch.logaddexp(_log_normal(z) + math.log(1 / 4), at_peak + math.log(3 / 4))
        return (self._log(z) - density).logsumexp(0) - math.log(count)


def _log_normal(z: Tensor) -> Tensor:
    return -(z.square() + math.log(2 * math.pi)).sum(-1) / 2


def student_log_marginal(
    residual: Tensor, covariance: Tensor, squared_scale: Tensor, dof: float, noise: Tensor
) -> Tensor:
    """[n], for residuals [n, D] that are a Gaussian of `covariance` plus independent Student-t noise.

    That noise is Gaussian with its precision times exp(u), so only u is integrated: on a grid for each output, from
    which the evenly spread normal points `noise` [S, D] pick combinations.
    """
    shape, count = dof / 2, len(noise)
    with torch.no_grad():
        low = -(residual.square() / squared_scale / dof).log1p() - 30 / (dof + 1) - 8 / dof**0.5
        spacing = (math.log1p(30 / dof + 8 / dof**0.5) - low)[..., None] / count
        u = low[..., None] + spacing * torch.arange(count, device=low.device)
        weights = shape * (u - u.exp() + math.log(shape)) - math.lgamma(shape) + spacing.log()
    added = squared_scale[..., None] * (-u).exp()
    variance = covariance.diagonal(dim1=1, dim2=2)[..., None] + added
    masses = weights - (residual[..., None].square() / variance + (2 * math.pi * variance).log()) / 2
    if residual.shape[1] == 1:
        return masses[:, 0].logsumexp(1)
    shares = masses.detach().log_softmax(2)
    levels = torch.special.ndtr(noise.T).expand_as(u).contiguous()
    picks = torch.searchsorted(shares.exp().cumsum(2), levels).clamp(max=count - 1)
    lower = torch.linalg.cholesky(covariance[:, None] + added.gather(2, picks).mT.diag_embed())
    whitened = torch.linalg.solve_triangular(lower, residual[:, None, :, None], upper=False)[..., 0]
    joint = _log_normal(whitened) - lower.diagonal(dim1=2, dim2=3).log().sum(2)
    return (joint + (weights - shares).gather(2, picks).sum(1)).logsumexp(1) - math.log(count)
