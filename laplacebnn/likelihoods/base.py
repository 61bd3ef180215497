"""The base class of the likelihoods, which derives all that the library needs from a `torch.distributions` object."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from laplacebnn.core.errors import check_positive
from laplacebnn.core.saving.serialize import PickleOnly, State, UserCode, is_option, user_object
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.fisher import fisher_information, hessian_of_own_log_prob, matrix_sqrt, support_of
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.tails import TINY

#: With more classes or outputs than this, a prediction has their variances and not their covariance.
LARGEST_COVARIANCE_BLOCK = 300
#: The members that a likelihood may replace by formulas, which then hold only for its own distribution.
_FORMULAS = (
    "elementwise",
    "log_probs",
    "log_tail",
    "score",
    "with_sigma",
    "hessian_sqrt_with_sigma",
    "weighted_statistics",
    "may_lack_scatter",
    "residual_warning",
    "hessian_sqrt",
    "statistics",
    "error",
    "error_per_beta",
    "error_is_linear_in_beta",
    "with_error",
    "sum_of_squares",
    "explains_little",
    "predictive",
    "can_calibrate",
    "cdf",
)
#: The name of every parameter that some likelihood lets the evidence choose, apart from beta.
TUNABLE_NAMES: dict[str, None] = {}


class Likelihood(ABC):
    """p(y | network output). A subclass supplies `distribution`, and the rest follows from it.

    The evidence chooses each attribute that the class names in `tuned_parameters`. Those must be positive numbers.

    Examples
    --------
    >>> class Waiting(Likelihood):
    ...     def distribution(self, output):
    ...         return torch.distributions.Exponential(rate=(-output).exp())
    >>> class Lifetime(Likelihood):
    ...     tuned_parameters = ("shape",)
    ...     shape = 1.0
    ...     def distribution(self, output):
    ...         return torch.distributions.Weibull(output.exp(), self.shape)
    """

    #: Whether each target depends on its own output alone.
    elementwise = False
    #: Whether the targets are class labels and the outputs are logits.
    is_classification = False
    #: Whether each logit is a label of its own, with the two classes 0 and 1.
    one_logit_per_label = False
    #: The axis of the network's output that holds the classes, where that may not be the last.
    class_dim: int | None = None
    #: Whether there is a noise precision beta for the evidence to choose.
    has_beta = False
    #: Whether the user left beta out.
    beta_is_default = False
    #: Whether -ln p is beta times a function of the residuals, plus a constant.
    error_is_linear_in_beta = True
    #: Whether a `Calibration` changes the predictive distribution.
    can_calibrate = False
    #: Whether the targets' known sigma is all their noise.
    needs_sigma = False
    #: Whether beta may be infinite, to say that.
    may_lack_scatter = False
    #: The names of the attributes, other than beta, that the evidence chooses.
    tuned_parameters: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        """Take back every formula that `cls` would inherit from a likelihood whose distribution it changes."""
        super().__init_subclass__()
        if isinstance(cls.tuned_parameters, str):
            cls.tuned_parameters = (cls.tuned_parameters,)
        TUNABLE_NAMES.update(dict.fromkeys(cls.tuned_parameters))

        def origin(name: str) -> int:
            return next(place for place, base in enumerate(cls.__mro__) if name in vars(base))

        # The nearest of the library's abstract classes, whose versions hold for any distribution.
        general = next(base for base in cls.__mro__ if base.__module__.startswith(__package__) and _is_abstract(base))
        changed_at = min(origin("distribution"), origin("log_prob"))
        outdated = [name for name in _FORMULAS if origin(name) > changed_at]
        if origin("log_prob") > origin("distribution"):
            outdated.append("log_prob")
        for name in outdated:
            if getattr(cls, name) is not getattr(general, name):
                setattr(cls, name, getattr(general, name))

    @abstractmethod
    def distribution(self, output: Tensor) -> Distribution:
        """Return the distribution of the targets, given outputs of shape [rows, ...]."""

    # Reading the targets

    def bind(self, output: Tensor, y: Tensor) -> "Likelihood":
        """Check this likelihood against a few rows, and return it with any options that the data decide."""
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

    def check_shapes(self, output: Tensor, y: Tensor) -> None:
        """Refuse targets that would broadcast against the output instead of matching it."""
        expected = self.target_shape(output)
        if y.shape != expected:
            raise ValueError(
                f"Each row of y has shape {tuple(y.shape[1:])}, but the network's output of shape "
                f"{tuple(output.shape[1:])} calls for {tuple(expected[1:])} under {type(self).__name__}. "
                "Change the number of outputs, or the targets."
            )

    def on_output_scale(self, y: Tensor) -> Tensor:
        """Return the targets on the scale on which the noise is added to the outputs."""
        return y

    def on_target_scale(self, values: Tensor) -> Tensor:
        """Invert `on_output_scale`."""
        return values

    def by_output(self, by_target: Tensor, output: Tensor) -> Tensor:
        """Give each output the entry of its own target. The result broadcasts against `output`."""
        if by_target.numel() == len(by_target):
            return by_target.view(-1, *[1] * (output.ndim - 1))
        return by_target.view(*by_target.shape, *[1] * (output.ndim - by_target.ndim))

    def describe_targets(self, output: Tensor) -> str:
        """Return a phrase, such as "3 classes", that is the same for all likelihoods of one task."""
        support = support_of(self.distribution(output))
        kind = "counts" if support is not None and support.is_discrete else "real targets"
        return f"{kind} of shape {tuple(self.target_shape(output)[1:])}"

    # The error and its curvature

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        """Return ln p(y | output) of each row, [rows]."""
        try:
            distribution = self.distribution(output)
        except ValueError:
            # A trial step of the optimiser can overflow a scale or a rate. It is then rejected for its infinite error.
            return output.flatten(1).sum(1) * 0 - torch.inf
        return distribution.log_prob(y).reshape(len(y), -1).sum(1)

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        """Return each target's own term of `log_prob`."""
        try:
            distribution = self.distribution(output)
        except ValueError:  # as in `log_prob`
            return y * 0 + output.sum() * 0 - torch.inf
        return distribution.log_prob(y)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        """Return ln P(target >= y) where `upper` is true, and elsewhere ln P(target <= y), in float64."""
        output = output.double()
        try:
            support = support_of(self.distribution(output))
        except ValueError:  # as in `log_prob`
            return y * 0 + output.sum() * 0 - torch.inf
        is_discrete = support is not None and support.is_discrete
        below = self.cdf(output, y.double() - upper.double() if is_discrete else y.double())
        return below.where(~upper, 1 - below).clamp(min=TINY).log()

    @torch.enable_grad()
    def score(self, output: Tensor, y: Tensor) -> Tensor:
        """Return the gradient of `log_prob` by the outputs, in their shape and dtype."""
        output = output.detach().requires_grad_()
        return torch.autograd.grad(self.log_prob(output, y).sum(), output)[0]

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        """Return B, where BB' is each row's expected Hessian of -ln p in its outputs, without the factor beta.

        Where a subclass's `log_prob` is not that of its `distribution`, as for a censored target, there is nothing
        to take the expectation over, and the Hessian is that of `log_prob` at the observed target.
        """
        if self.has_own_log_prob:
            return matrix_sqrt(hessian_of_own_log_prob(self.distribution, self.log_prob, output, y))
        return matrix_sqrt(fisher_information(self.distribution, output, y))

    @property
    def has_own_log_prob(self) -> bool:
        """Whether a user's subclass overrides `log_prob`."""
        return not type(self).log_prob.__module__.startswith(__package__)

    def check_curvature(self, output: Tensor, y: Tensor) -> None:
        """Refuse a subclass whose curvature would be silently wrong, such as one with a piecewise linear `log_prob`."""
        if not self.has_own_log_prob:
            return
        # Outputs near the targets are tried too, since a robust loss is flat only in its tails.
        near = y.to(output) + 1e-3 if y.shape == output.shape else torch.zeros_like(output)
        varies = not torch.equal(self.log_prob(output, y), self.log_prob(near, y))
        if varies and not any(self.hessian_sqrt(trial, y).diagonal().any() for trial in (output, near)):
            raise ValueError(
                f"The log_prob of {type(self).__name__} has no second derivative in the outputs, so it gives no error "
                "bars. Leave log_prob out, and let `distribution` return the matching distribution."
            )

    def statistics(self, output: Tensor, y: Tensor) -> LossStatistics:
        """Return the sums over these rows that `error` takes."""
        total = -self.log_prob(output, y).sum(dtype=torch.float64).reshape(1)
        return LossStatistics(total, torch.full_like(total, y.numel()))

    def error(self, statistics: LossStatistics) -> Tensor:
        """Return -ln p(y | w) of the rows behind `statistics`, with every constant."""
        return statistics.total.sum()

    def error_per_beta(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        """Return the term of -ln p(y | w) that beta number `index` multiplies, up to a constant."""
        return -self.log_prob(output, y).sum()

    def with_error(self, statistics: LossStatistics, error: Tensor) -> LossStatistics:
        """Return statistics of the same rows, shifted so that they give this `error`."""
        shift = (error - self.error(statistics)) / len(statistics.total)
        return replace(statistics, total=statistics.total + shift)

    def explains_little(self, fitted: LossStatistics, constant: LossStatistics) -> bool:
        """Return whether a fit gains less over a constant output than halving a Gaussian's variance would."""
        gain = self.error(constant) - self.error(fitted)
        return bool(gain < constant.count.sum() * math.log(2) / 2)

    def residual_warning(self, output: Tensor, y: Tensor, weight: Tensor, gamma_share: float) -> str | None:
        """Return the reason, if any, why these training rows belie the likelihood. `gamma_share` is gamma / N."""
        return None

    # The parameters that the evidence chooses

    def parameter_values(self) -> dict[str, float]:
        """Return the values of `tuned_parameters`, by name."""
        values = {name: getattr(self, name) for name in self.tuned_parameters}
        for name, value in values.items():
            check_positive(name, value)
        return values

    def with_parameters(self, **values: float) -> Self:
        """Return a copy with other values of some of the `tuned_parameters`."""
        likelihood = copy.copy(self)
        for name, value in values.items():
            object.__setattr__(likelihood, name, value)
        return likelihood

    # A known sigma

    def with_sigma(self, sigma: Tensor) -> "Likelihood":
        """Return the likelihood of targets whose noise has the further variance sigma^2."""
        raise ValueError(
            f"sigma adds to the noise of each target, from row 0 on, but {type(self).__name__} has no noise to add to. "
            "Leave sigma out, or use a likelihood such as Gaussian()."
        )

    def hessian_sqrt_with_sigma(self, output: Tensor, y: Tensor, sigma: Tensor) -> HessianSqrt:
        """Return the B of `with_sigma(sigma)`, without the factor of this likelihood's beta."""
        return self.with_sigma(sigma).hessian_sqrt(output, y)

    # The noise precision, for which see `NoiseLikelihood`

    def betas(self, device: torch.device) -> Tensor:
        """Return the betas as float64 [n_betas], or a single 1 where there is no beta."""
        return torch.ones(1, dtype=torch.float64, device=device)

    def with_beta(self, beta: Any) -> Self:
        """Return this likelihood with another beta."""
        raise ValueError(f"{self!r} has no beta. Leave it out.")

    def weighted_statistics(self, output: Tensor, y: Tensor, weight: Tensor) -> LossStatistics:
        """Return `statistics` with a weight on each target, for a likelihood with a beta."""
        raise TypeError(f"{self!r} has no beta.")

    def sum_of_squares(self, statistics: LossStatistics) -> Tensor:
        """Return the sum of squared errors in PRML 5.180, [n_betas]."""
        raise TypeError(f"{self!r} has no beta.")

    # Prediction

    def predictive(
        self, means: Tensor, covariances: Tensor | None, calibration: Calibration = UNCALIBRATED
    ) -> OutputMixture:
        """Return the distribution of the targets, given Gaussians over the outputs as `OutputMixture` describes."""
        return OutputMixture(self, means, covariances, calibration)

    def covariance_block(self, output: Tensor) -> int:
        """Return how many neighbouring outputs a prediction needs the joint covariance of."""
        return output.shape[-1] if output.shape[-1] <= LARGEST_COVARIANCE_BLOCK else 1

    def without_idle_shift(self, change: Tensor, output: Tensor) -> Tensor:
        """Return a change in the outputs less any part of it that leaves the distribution as it is."""
        return change

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        """Return P(target <= y), elementwise. Where the distribution has none, quantiles are read from samples."""
        return self.distribution(output).cdf(y)

    def class_table(self, probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Flatten `probs` [..., classes] and `labels` to [n, classes] and [n], keeping the labels that count."""
        raise TypeError(f"{self!r} is not a likelihood for classes.")

    # Saving

    def to_state(self) -> State:
        """Return the entries of a state that describe this likelihood. A file has only the name of a user's own."""
        beta = getattr(self, "beta", None) if self.has_beta else None
        if is_option(self):
            return {"likelihood": self, "beta": beta}
        own = PickleOnly({"likelihood": self})
        return {"likelihood": type(self).__name__, "beta": beta, "parameters": self.parameter_values(), "own": own}

    @staticmethod
    def from_state(state: State, user_code: UserCode) -> "Likelihood":
        if isinstance(state["likelihood"], Likelihood):
            return state["likelihood"]
        name = state["likelihood"]
        likelihood = user_object(state.get("own", {}), user_code, "likelihood", f"a {name}")
        if type(likelihood).__name__ != name:
            raise ValueError(f"likelihood= is a {type(likelihood).__name__}, but the model was fitted with a {name}.")
        if parameters := state.get("parameters"):
            if set(parameters) != set(likelihood.tuned_parameters):
                raise ValueError(f"likelihood= must have the tuned_parameters that were saved, {tuple(parameters)}.")
            likelihood = likelihood.with_parameters(**parameters)
        return likelihood.with_beta(state["beta"]) if likelihood.has_beta else likelihood

    def __repr__(self) -> str:
        parameters = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.tuned_parameters)
        return f"{type(self).__name__}({parameters})"


def _is_abstract(likelihood_class: Any) -> bool:
    return likelihood_class.distribution is Likelihood.distribution


def match_axes(y: Tensor, shape: torch.Size) -> Tensor:
    """Add or drop axes of length 1 so that `y` has as many as `shape`. So (N,) and (N, 1) are the same targets."""
    while y.ndim > len(shape) and y.shape[-1] == 1:
        y = y.squeeze(-1)
    if y.ndim + 1 == len(shape) and 1 in shape[1:]:
        return y.unsqueeze(-1 if shape[-1] == 1 else 1)
    return y
