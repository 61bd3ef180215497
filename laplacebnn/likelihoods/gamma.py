"""The likelihood for positive amounts whose scatter grows in proportion to their mean."""

from dataclasses import dataclass

from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.errors import check_positive
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.target_options import refuse
from laplacebnn.likelihoods.base import Likelihood, match_axes, parameter_like
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.tails import by_scipy, log_of_tail


@loadable_option
@dataclass(frozen=True)
class Gamma(Likelihood):
    """Positive amounts with mean m and variance m^2 / shape. The network outputs ln m.

    Parameters
    ----------
    shape : float
        The fit starts from it. At 1 the amounts are exponential.

    Examples
    --------
    >>> amounts = lb.Gamma(shape=4.0).distribution(torch.zeros(1, 1))
    >>> amounts.mean.item(), amounts.variance.item()
    (1.0, 0.25)
    """

    shape: float = 1.0
    elementwise = True
    tuned_parameters = ("shape",)

    def __post_init__(self) -> None:
        check_positive("shape", self.shape)
        object.__setattr__(self, "shape", float(self.shape))

    def distribution(self, output: Tensor) -> Distribution:
        shape = parameter_like(self.shape, output)
        return distributions.Gamma(shape, shape * (-output).exp(), validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return as_positive(y, output, "Gamma")

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        log_y = y.double().log()
        log_ratio = log_y - output
        shape = parameter_like(self.shape, log_y)
        return shape * (log_ratio - log_ratio.expm1()) + (shape * (shape.log() - 1) - shape.lgamma()) - log_y

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return Gamma.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return parameter_like(self.shape, output) * (y.log() - output).expm1()

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt(parameter_like(self.shape, output).sqrt().expand(output.shape))

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        shape = parameter_like(self.shape, output)
        return by_scipy(special.gammainc, shape, shape * y.clamp(min=0) * (-output).exp())

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        output = output.double()
        y = y.double()
        shape = parameter_like(self.shape, output)
        above = by_scipy(special.gammaincc, shape, shape * y * (-output).exp())

        def slope(output: Tensor) -> Tensor:
            size = y * self.log_probs(output, y).exp()
            return size.where(upper, -size)

        return log_of_tail(output, above.where(upper, self.cdf(output, y)), slope)


def as_positive(y: Tensor, output: Tensor, likelihood: str) -> Tensor:
    """Check that `y` is above 0, and return it in the axes and dtype of the output."""
    y = match_axes(y, output.shape).to(output.dtype)
    refuse(
        y <= 0,
        f"{likelihood} targets must be above 0, but y is not at {{}}. If 0 is a true value, use "
        f"ZeroInflated({likelihood}()). If it stands for one below a limit, give that, with left_censored=.",
    )
    return y
