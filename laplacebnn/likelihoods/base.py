"""The base class of the likelihoods, which derives all that the library needs from a `torch.distributions` object."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from laplacebnn.core.autograd import gradient_at
from laplacebnn.core.errors import check_positive
from laplacebnn.core.random import redirected, seeded
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.fisher import fisher_information, hessian_of_own_log_prob, matrix_sqrt, support_of
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.tails import TINY

#: The name of every parameter that some likelihood lets the evidence choose, apart from beta.
TUNABLE_NAMES: dict[str, None] = {}
#: The members that a subclass may replace by formulas, which then hold only for its own distribution.
FORMULAS = (
    *("elementwise", "given", "log_probs", "cdf", "log_tail", "score", "hessian_sqrt"),
    *("statistics", "error", "residual_warning", "predictive"),
)

#: The options of `Targets` that only some likelihoods use: what each means, what the others lack, and one that has it.
_USES = {
    "sigma": ("adds to the noise of each target", "has no noise to add to", "Gaussian()"),
    "trials": ("says of how many trials each target counts the successes", "has no trials", "Binomial()"),
    "exposure": ("multiplies the mean of each count", "has no rate to multiply", "Poisson()"),
}


class Likelihood(ABC):
    """p(y | network output). A subclass supplies `distribution`, and the rest follows from it.

    In every method, `output` [n, ...] is the network's output on n rows, and `y` [n, ...] is their targets as
    `targets` returns them. C is the number of outputs in a row.

    Attributes
    ----------
    tuned_parameters : tuple of str
        The names of the attributes that a fit estimates. Each is a number, or a tuple of numbers.
    constraints : dict of str to torch.distributions.constraints.Constraint
        The range of any of those that is not simply positive, such as `constraints.unit_interval`.

    Examples
    --------
    >>> class Lifetime(lb.Likelihood):
    ...     tuned_parameters = ("shape",)
    ...     shape = 1.0
    ...     def distribution(self, output):
    ...         return torch.distributions.Weibull(output.exp(), self.shape)
    >>> lb.Model(lb.mlp(3, 10, 1, seed=0), Lifetime()).likelihood
    Lifetime(shape=1.0)
    """

    #: Whether each target depends on its own output alone.
    elementwise = False
    #: Whether the targets are class labels and the outputs are logits.
    is_classification = False
    #: The axis of the network's output that holds the classes, where that may not be the last.
    class_dim: int | None = None
    #: Whether there is a noise precision beta for the evidence to choose.
    has_beta = False
    #: The names of the attributes, other than beta, that the evidence chooses.
    tuned_parameters: ClassVar[tuple[str, ...]] = ()
    constraints: ClassVar[Mapping[str, Constraint]] = {}

    _formulas: ClassVar[tuple[str, ...]] = FORMULAS

    def __init_subclass__(cls) -> None:
        """Take back every formula that `cls` would inherit from a likelihood whose distribution it changes."""
        super().__init_subclass__()
        if isinstance(cls.tuned_parameters, str):
            cls.tuned_parameters = (cls.tuned_parameters,)
        TUNABLE_NAMES.update(dict.fromkeys(cls.tuned_parameters))

        def origin(name: str) -> int:
            return next(place for place, base in enumerate(cls.__mro__) if name in vars(base))

        # The nearest of the library's abstract classes, whose versions hold for any distribution.
        own: list[Any] = [base for base in cls.__mro__ if base.__module__.startswith(__package__)]
        general = next(base for base in own if base.distribution is Likelihood.distribution)
        changed_at = min(origin("distribution"), origin("log_prob"))
        outdated = [name for name in cls._formulas if origin(name) > changed_at]
        if origin("log_prob") > origin("distribution"):
            outdated.append("log_prob")
        for name in outdated:
            if getattr(cls, name) is not getattr(general, name):
                setattr(cls, name, getattr(general, name))

    @abstractmethod
    def distribution(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets, given the network's output.

        Parameters
        ----------
        output : Tensor [n, ...]

        Returns
        -------
        torch.distributions.Distribution
            One draw from it has the shape of the n rows' targets.
        """

    # Reading the targets

    def bind(self, output: Tensor, y: Tensor) -> "Likelihood":
        """Check this likelihood against a few rows, and return it with any options that the data decide.

        Here `y` is as the user gave it, and only its shape after the first axis need match `output`.
        """
        return self

    def target_shape(self, output: Tensor) -> torch.Size:
        """Return the shape of the targets that belong to `output`."""
        distribution = self.distribution(output)
        return distribution.batch_shape + distribution.event_shape

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        """Check `y`, and return it in the shape and dtype that `log_prob` takes.

        `output` is only an example of the network's output, and may belong to other rows.
        """
        y = match_axes(y, self.target_shape(output)).to(output.dtype)
        support = support_of(self.distribution(output[:1]))
        if support is not None and not support.check(y).all():
            raise ValueError(f"y has values outside the support of {type(self).__name__}, which is {support}.")
        return y

    def by_output(self, by_target: Tensor, output: Tensor) -> Tensor:
        """Give each output the entry of `by_target`, such as a weight, that belongs to its own target.

        `by_target` has one entry for each row or each target. The result broadcasts against `output`.
        """
        if by_target.numel() == len(by_target):
            return by_target.view(-1, *[1] * (output.ndim - 1))
        return by_target.view(*by_target.shape, *[1] * (output.ndim - by_target.ndim))

    def given(self, targets: Targets) -> "Likelihood":
        """Return the likelihood of these very rows, with what is known of them, such as their sigma.

        Its methods take only outputs that line up with `targets`. Weights and limits are left to `Terms`.
        """
        check_uses(self, targets)
        return self

    # The error and its curvature

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """Return ln p(y | output) of each row, [n]."""
        return Likelihood.log_probs(self, output, y).reshape(len(y), -1).sum(1)

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        """Return each target's own term of `log_prob`, in the shape of `y` unless a row's targets form one event."""
        try:
            distribution = self.distribution(output)
        except ValueError:
            # A trial step of the optimiser can overflow a scale or a rate. It is then rejected for its infinite error.
            return y * 0 + output.sum() * 0 - torch.inf
        return distribution.log_prob(y)

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        """Return P(target <= y), elementwise. Where the distribution has none, quantiles are read from samples."""
        return self.distribution(output).cdf(y)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        """Return ln P(target >= y) where `upper` is true, and elsewhere ln P(target <= y).

        `upper` is boolean and broadcasts against `y`. The result is float64, in the shape of `y`.
        """
        output = output.double()
        try:
            support = support_of(self.distribution(output))
        except ValueError:  # as in `log_probs`
            return y * 0 + output.sum() * 0 - torch.inf
        below = self.cdf(output, y.double() - upper.double() if support and support.is_discrete else y.double())
        return below.where(~upper, 1 - below).clamp(min=TINY).log()

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        """Return d ln p(y | output) / d output, in the shape and dtype of `output`."""
        return gradient_at(lambda variable: self.log_prob(variable, y), output)

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        """Return B, where BB' [C, C] is each row's E[-d^2 ln p / d output^2], without the factor beta.

        Where a subclass's `log_prob` is not that of its `distribution`, as for a censored target, there is nothing
        to take the expectation over, and the Hessian is that of `log_prob` at the observed target.
        """
        if has_own_log_prob(self):
            return matrix_sqrt(hessian_of_own_log_prob(self.distribution, self.log_prob, output, y))
        return matrix_sqrt(fisher_information(self.distribution, output, y))

    def statistics(self, output: Tensor, y: Tensor) -> LossStatistics:
        """Return the sums over these rows that `error` takes. By default they are -ln p and the number of targets."""
        total = -self.log_prob(output, y).sum(dtype=torch.float64).reshape(1)
        return LossStatistics(total, torch.full_like(total, y.numel()))

    def error(self, statistics: LossStatistics) -> Tensor:
        """Return -ln p(y | w) of the rows behind `statistics`, with every constant."""
        return statistics.total.sum()

    def residual_warning(self, output: Tensor, y: Tensor, weight: Tensor, gamma_share: float) -> str | None:
        """Return the reason, if any, why these training rows belie the likelihood.

        Parameters
        ----------
        output, y : Tensor [n, ...]
        weight : Tensor
            How often each target counts, in the shape of `y`. It is 0 for a limit or a missing value.
        gamma_share : float
            gamma / N, the share of the residuals' variance that the fit has absorbed.
        """
        return None

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> Any:
        """Return the targets' distribution in closed form, as a subclass of `OutputMixture`, or None for quadrature.

        `means` [M, n, ...] and `covariances` [M, n, G, g, g] are Gaussians over the outputs, as that class describes.
        """
        return None

    # The parameters that the evidence chooses

    def hyperparameters(self) -> dict[str, Any]:
        """Return the present values by name: each of `tuned_parameters`, and any "beta", which may be a tuple."""
        values = {name: getattr(self, name) for name in self.tuned_parameters}
        for name, value in values.items():
            if name not in self.constraints:
                check_positive(name, value)
            elif not self.constraints[name].check(torch.tensor(value, dtype=torch.float64, device="cpu")).all():
                raise ValueError(f"{name} must be in {self.constraints[name]}, not {value!r}.")
        return values

    def with_hyperparameters(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with these values of some of the `hyperparameters`.

        A tensor with several axes has a value for each row, and is kept. Such a copy serves only `Terms`.
        """
        likelihood = copy.copy(self)
        for name, value in values.items():
            if name not in self.tuned_parameters:
                raise ValueError(f"{self!r} has no {name}. Leave it out.")
            if not is_by_rows(value):
                value = tuple(map(float, value)) if isinstance(getattr(self, name), tuple) else float(value)
            object.__setattr__(likelihood, name, value)
        return likelihood

    def betas(self, device: torch.device) -> Tensor:
        """Return the betas as float64 [n_betas], or a single 1 where there is no beta."""
        return torch.ones(1, dtype=torch.float64, device=device)

    def __repr__(self) -> str:
        parameters = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.tuned_parameters)
        return f"{type(self).__name__}({parameters})"


def is_by_rows(value: Any) -> bool:
    """Return whether a parameter has a value for each row."""
    return isinstance(value, Tensor) and value.ndim > 1


def parameter_like(value: Any, tensor: Tensor) -> Tensor:
    """Return a parameter, which is a number or has one for each row, in the dtype and on the device of `tensor`."""
    return value.to(tensor) if isinstance(value, Tensor) else tensor.new_full((), value)


def match_axes(y: Tensor, shape: torch.Size) -> Tensor:
    """Add or drop axes of length 1 so that `y` has as many as `shape`. So (N,) and (N, 1) are the same targets."""
    while y.ndim > len(shape) and y.shape[-1] == 1:
        y = y.squeeze(-1)
    if y.ndim + 1 == len(shape) and 1 in shape[1:]:
        return y.unsqueeze(-1 if shape[-1] == 1 else 1)
    return y


def is_discrete(likelihood: Likelihood, output: Tensor) -> bool:
    """Return whether the targets are whole numbers."""
    support = support_of(likelihood.distribution(torch.zeros_like(output[:1]).detach()))
    return support is not None and support.is_discrete


def cdf_anywhere(likelihood: Likelihood, output: Tensor, y: Tensor) -> Tensor:
    """Return the likelihood's `cdf`, also between counts and outside the support, where torch's may refuse."""
    distribution = likelihood.distribution(output)
    support = support_of(distribution)
    if support is not None and support.is_discrete:
        y = y.floor()
    inside = y.isfinite() if support is None or support.event_dim else y.isfinite() & support.check(y)
    if inside.all():
        return likelihood.cdf(output, y)
    with seeded(0, y.device), redirected():
        stand_in = distribution.sample().to(y)
    return likelihood.cdf(output, y.where(inside, stand_in)).where(inside, (y > stand_in).to(y))


def check_uses(likelihood: Likelihood, targets: Targets, *used: str) -> None:
    """Refuse any option of `targets` that a likelihood would ignore, since it takes only those that are `used`."""
    for name in targets.options:
        if name in _USES and name not in used:
            meaning, lack, example = _USES[name]
            raise ValueError(
                f"{name} {meaning}, from row 0 on, but {type(likelihood).__name__} {lack}. "
                f"Leave {name} out, or use a likelihood such as {example}."
            )


def has_own_log_prob(likelihood: Likelihood) -> bool:
    """Return whether a user's subclass overrides `log_prob`."""
    return not type(likelihood).log_prob.__module__.startswith(__package__)
