"""The likelihood for the number of successes in a known number of trials."""

import copy
from dataclasses import dataclass

import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, check_uses
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.tails import by_scipy, log_of_tail
from laplacebnn.likelihoods.poisson import as_counts, overdispersion


class _Binomial(distributions.Binomial):
    entropy = Distribution.entropy  # torch's lists every count, which takes memory in proportion to the trials


@loadable_option
@dataclass(frozen=True)
class Binomial(Likelihood):
    """The number of successes in each row's `trials`, which `Targets` and `predictive` take. The output is a logit.

    Without `trials` there is one, so a prediction's mean is then the probability of a success.

    Examples
    --------
    >>> dose = torch.tensor([-1.0, 0.0, 1.0, 2.0])
    >>> model = lb.curve(lambda x, a, b: a + b * x, {"a": 0.0, "b": 1.0}, lb.Binomial())
    >>> post = lb.fit(model, (dose, lb.Targets([3, 9, 15, 18], trials=20)))
    >>> round(float(post.predictive([0.0], trials=100).mean))
    43
    """

    elementwise = True
    #: `given` replaces it by each target's own.
    trials = torch.ones((), device="cpu")

    def distribution(self, output: Tensor) -> Distribution:
        return _Binomial(self.trials.to(output), logits=output, validate_args=False)

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        return as_counts(y, output, "Binomial", "For shares, pass share * trials, with lb.Targets(..., trials=trials).")

    def given(self, targets: Targets) -> Likelihood:
        check_uses(self, targets, "trials")
        likelihood = copy.copy(self)
        vars(likelihood).update(targets.conditions)
        return likelihood

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        # The terms are far larger than their sum, which float32 would lose.
        output = output.double()
        successes = y.double()
        failures = self.trials - successes
        log_ways = (successes + failures + 1).lgamma() - (successes + 1).lgamma() - (failures + 1).lgamma()
        return log_ways + successes * logsigmoid(output) + failures * logsigmoid(-output)

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return Binomial.log_probs(self, output, y).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        return y * (-output).sigmoid() - (self.trials - y) * output.sigmoid()

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt((self.trials * output.sigmoid() * (-output).sigmoid()).sqrt())

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        return self._at_least(self.trials - y, -output)  # so many failures

    def _at_least(self, count: Tensor, output: Tensor) -> Tensor:
        probability = by_scipy(special.betainc, count, self.trials - count + 1, output.sigmoid())
        return probability.where(count > 0, 1).where(count <= self.trials, 0)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        # At most y successes are at least trials - y failures, whose logit has the other sign.
        logits = output.double().where(upper, -output.double())
        count = y.double().where(upper, self.trials - y.double())

        def slope(logits: Tensor) -> Tensor:
            return count * self.log_probs(logits, count).exp() * (-logits).sigmoid()

        return log_of_tail(logits, self._at_least(count, logits), slope)

    def residual_warning(self, output: Tensor, y: Tensor, weight: Tensor, gamma_share: float) -> str | None:
        """Test for overdispersion by the score of a beta-binomial (Tarone 1979)."""
        probability = output.double().sigmoid()
        variance = self.trials * probability * (1 - probability)
        residual = y - self.trials * probability
        expected = variance + (1 - 2 * probability) * residual
        spread = 2 * variance * (self.trials - 1) * probability * (1 - probability)
        ratio = overdispersion(residual, variance, expected, spread, weight, gamma_share)
        if ratio is None:
            return None
        return (
            f"The successes are overdispersed: they vary {ratio:.3g} times as much as Binomial allows, so the error "
            "bars are too narrow. The model misses something that the trials of a row share. Add it, or fit the "
            "shares with Beta()."
        )
