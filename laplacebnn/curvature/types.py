"""The approximations to the Hessian H. All but the exact one are sums of J'BB'J, and differ only in B."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.random import generator_on
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.likelihoods.general.terms import Terms
from laplacebnn.likelihoods.noise import has_gaussian_noise
from laplacebnn.model.model import Model


@dataclass(frozen=True)
class CurvatureType:
    """The base class of the options for `Laplace(curvature=)`."""

    description: ClassVar[str]
    #: Whether H takes second derivatives of the network, and may be indefinite.
    is_exact = False
    #: Whether H is the Gauss-Newton matrix, and whether it is so at least on average.
    is_ggn = False
    estimates_ggn = False
    #: Whether B is drawn at random.
    is_random = False
    #: Whether H can be kept as one term for each output's beta.
    separates_betas = True
    #: The posterior precision is alpha I + beta^power H.
    beta_power = 1

    def hessian_sqrt(self, terms: Terms, output: Tensor) -> HessianSqrt:
        """Return each row's B [C, K], for which H is the sum of J'BB'J, from a batch's terms and output [n, C]."""
        return terms.hessian_sqrt(output)

    def scale(self, model: Model) -> Tensor:
        """Return the factor [n_betas] on H in the posterior precision."""
        return model.betas**self.beta_power

    def check_betas(self, n_betas: int) -> None:
        """Refuse several betas, unless H can be kept as one term for each."""
        if n_betas > 1 and not self.separates_betas:
            raise ValueError(
                f'A beta per output cannot be told apart in the {self.description}. Use one beta, or curvature="ggn".'
            )

    def check_beta_can_change(self, likelihood: Likelihood) -> None:
        """Refuse to change beta at a fixed H, if H itself depends on beta."""
        if likelihood.has_beta and not (has_gaussian_noise(likelihood) or self.estimates_ggn):
            raise ValueError(
                f"The {self.description} of a {type(likelihood).__name__} likelihood changes its form with beta. "
                'Use curvature="ggn", or hold beta with Evidence(fixed=("beta",)).'
            )


class GGN(CurvatureType):
    """The generalised Gauss-Newton matrix: PRML's outer-product approximation (5.84), for any likelihood."""

    description = "Gauss-Newton"
    is_ggn = True
    estimates_ggn = True


class ExactHessian(CurvatureType):
    """The Hessian itself."""

    description = "exact Hessian"
    is_exact = True


@loadable_option
@dataclass(frozen=True)
class SampledFisher(CurvatureType):
    """The Gauss-Newton matrix, estimated without bias from random directions in each row's outputs.

    A row's term J'BB'J becomes J'B S S'B'J / samples, where S [K, samples] holds random signs.

    Parameters
    ----------
    samples : int
        The directions, and so the backward passes, for each row. A row with no more than this is taken exactly.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> labels = torch.arange(20) // 4
    >>> model = lb.Model(lb.mlp(1, 3, 5, seed=0), lb.Categorical())
    >>> method = lb.Laplace(curvature=lb.SampledFisher(2), structure="diag", optimizer=None, tune=None)
    >>> lb.fit(model, (x, labels), method).predictive(x).probs.shape
    torch.Size([20, 5])
    """

    samples: int = 4
    description = "sampled Fisher"
    estimates_ggn = True
    is_random = True
    separates_betas = False

    def __post_init__(self) -> None:
        check_count("samples", self.samples)

    def hessian_sqrt(self, terms: Terms, output: Tensor) -> HessianSqrt:
        return mixed_at_random(terms.hessian_sqrt(output), self.samples, output)


def mixed_at_random(exact: HessianSqrt, samples: int, like: Tensor) -> HessianSqrt:
    """Return a B of at most `samples` directions, whose BB' is on average that of `exact`."""
    if exact.count <= samples:
        return exact
    # Random signs have the same mean as sampled labels, and far less variance where one class is nearly sure.
    signs = like.new_empty(len(like), samples, exact.count)
    signs.bernoulli_(generator=generator_on(like.device)).mul_(2).sub_(1)
    return HessianSqrt(exact.mix(signs / samples**0.5))


class EmpiricalFisher(CurvatureType):
    """The sum of the outer products of the rows' gradients, at the observed targets."""

    description = "empirical Fisher"
    separates_betas = False
    beta_power = 2

    def hessian_sqrt(self, terms: Terms, output: Tensor) -> HessianSqrt:
        return terms.gradient_sqrt(output)


CURVATURE_TYPES = {
    "ggn": GGN(),
    "exact": ExactHessian(),
    "sampled_fisher": SampledFisher(),
    "empirical_fisher": EmpiricalFisher(),
}


def as_curvature_type(option: Any) -> CurvatureType:
    """Return the object that `Laplace(curvature=option)` stands for."""
    if isinstance(option, CurvatureType):
        return option
    check_choice("curvature", option, CURVATURE_TYPES, "or lb.SampledFisher(samples)")
    return CURVATURE_TYPES[option]
