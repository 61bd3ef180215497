"""Where a curvature comes from. All but the exact Hessian are sums of J'BB'J, and differ only in B."""

from dataclasses import dataclass

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.gaussian import StudentT
from laplacebnn.likelihoods.hessian_sqrt import HessianSqrt


@dataclass(frozen=True)
class Source:
    """The generalised Gauss-Newton matrix, and the base of the other sources."""

    description = "Gauss-Newton"
    exact = False
    #: The curvature is H times beta to this power.
    power = 1
    #: Whether it is the Gauss-Newton matrix, at least on average, and so fit to guide a search.
    guides = True

    def root(self, likelihood: Likelihood, output: Tensor, y: Tensor) -> HessianSqrt:
        return likelihood.root(output, y)


class Exact(Source):
    description, exact, guides = "exact Hessian", True, False


@dataclass(frozen=True)
class SampledFisher(Source):
    """The Gauss-Newton matrix, estimated without bias from random directions in each row's outputs.

    Parameters
    ----------
    samples : int
        The directions, and so the backward passes, for each row. A row with no more than this is taken exactly.
    """

    samples: int = 4
    description = "sampled Fisher"

    def __post_init__(self) -> None:
        check_count("samples", self.samples)

    def root(self, likelihood: Likelihood, output: Tensor, y: Tensor) -> HessianSqrt:
        root = likelihood.root(output, y)
        if root.count <= self.samples:
            return root
        # Random signs have the mean of sampled labels, and far less variance where one class is nearly sure.
        signs = output.new_empty(len(output), self.samples, root.count).bernoulli_().mul_(2).sub_(1)
        return HessianSqrt(root.mix(signs / self.samples**0.5))


class EmpiricalFisher(Source):
    """The outer products of the rows' gradients at the observed targets."""

    description, power, guides = "empirical Fisher", 2, False

    @torch.enable_grad()
    def root(self, likelihood: Likelihood, output: Tensor, y: Tensor) -> HessianSqrt:
        output = output.detach().requires_grad_()
        return HessianSqrt(torch.autograd.grad(likelihood.part(output, y, 0), output)[0].flatten(1)[:, None])


SOURCES = {"ggn": Source(), "exact": Exact(), "sampled_fisher": SampledFisher(), "empirical_fisher": EmpiricalFisher()}


def check_beta_can_change(likelihood: Likelihood, source: Source) -> None:
    if isinstance(likelihood, StudentT) and not source.guides:
        raise ValueError(
            f"The {source.description} of a StudentT likelihood changes its form with beta. "
            'Use curvature="ggn", or hold beta with Evidence(fixed=("beta",)).'
        )
