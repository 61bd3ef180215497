"""A Newton step on a likelihood's parameter that has no formula, from differences that add up over batches."""

import math

import torch
from torch import Tensor

from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.terms import Terms, terms_of

#: The spacing of the five points in the parameter's logarithm. Their differences are then good to about 1e-7.
SPACING = 0.04
#: The longest step in that logarithm. Half of it is taken where the objective is not concave.
LONGEST_STEP = 3.0
#: A parameter that runs to a limit stops where the slope in its logarithm, and so what is left to gain, is below this.
FADING_SLOPE = 1e-4


class StencilStep:
    """Five values of one parameter, evenly spaced in its logarithm around the present one.

    "beta" may have a value for each output. Each governs its own terms, so they move together.

    Attributes
    ----------
    value : Tensor [k]
    likelihoods : list of Likelihood
        The likelihood at each of the five values.
    """

    def __init__(self, likelihood: Likelihood, name: str, device: torch.device) -> None:
        self.name = name
        self.value = torch.tensor(likelihood.hyperparameters()[name], dtype=torch.float64, device=device).reshape(-1)
        values = [self.value * math.exp(SPACING * k) for k in range(-2, 3)]
        self.likelihoods = [likelihood.with_hyperparameters({name: value}) for value in values]

    def terms(self, y: Targets) -> list[Terms]:
        """Return a batch's terms at each of the five values, in float64."""
        y = y.cast(torch.float64)
        return [terms_of(likelihood, y) for likelihood in self.likelihoods]

    def by_value(self, by_beta: Tensor) -> Tensor:
        """Turn sums [5, n_betas] into those [5, k] that each value of the parameter governs."""
        return by_beta if self.name == "beta" else by_beta.sum(1, keepdim=True)

    def log_likelihoods(self, output: Tensor, y: Targets) -> Tensor:
        """Return a batch's log-likelihood at the five values, [5, k]."""
        return self.by_value(torch.stack([terms.log_prob_by_beta(output.double()) for terms in self.terms(y)]))

    def step(self, log_likelihoods: Tensor, other_slope: Tensor | float = 0.0) -> Tensor:
        """Return the step [k] in the logarithm u that maximises the log-likelihood plus `other_slope` times u.

        It is Newton's step for a function a u - b exp(u). The log-likelihood of plain Gaussian noise is one, so for
        that the step gives MacKay's rule exactly.
        """
        first = slope(log_likelihoods) + other_slope
        second = second_slope(log_likelihoods)
        newton = (1 - first / second).clamp(min=math.exp(-LONGEST_STEP), max=math.exp(LONGEST_STEP)).log()
        is_fading = (first.abs() < FADING_SLOPE) & (newton.abs() > 0.1)
        return newton.where(~is_fading, 0).where(second < 0, LONGEST_STEP / 2 * first.sign()).nan_to_num(0)

    def moved(self, step: Tensor) -> Tensor:
        return self.value * step.exp()


def slope(values: Tensor) -> Tensor:
    """Return the derivative [k] by the parameter's logarithm, from values [5, k] on the stencil."""
    return (values[0] - values[4] + 8 * (values[3] - values[1])) / (12 * SPACING)


def second_slope(values: Tensor) -> Tensor:
    """Return the second derivative [k], as `slope` does the first."""
    return torch.tensordot(values.new_tensor([-1, 16, -30, 16, -1]), values, 1) / (12 * SPACING**2)


def sigma_sums(y: Targets, kept_axes: int = 0) -> Tensor:
    """Return the sum of the weights, and that of the weights over sigma^2, which is infinite without a sigma."""
    weight = y.entry_weights.double()
    sigma = weight.new_zeros(()) if y.sigma is None else y.sigma.double()
    return torch.stack([weight, (weight / sigma.square()).where(weight > 0, 0)]).flatten(kept_axes + 1).sum(-1)


def beta_ceiling(sums: Tensor) -> Tensor:
    """Return the largest beta that makes a difference beside the sigmas, given the sum of their `sigma_sums`."""
    # With a millionth of their variance as scatter, beta can still find its way back.
    return sums[1] / sums[0] / 1e-6
