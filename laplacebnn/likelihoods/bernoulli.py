"""Labels of 0 and 1, and MacKay's moderated output."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.nn import functional

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.likelihoods.base import match_axes
from laplacebnn.likelihoods.classification import ClassLikelihood, ClassMixture, format_labels
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture


@loadable_option
@dataclass(frozen=True)
class Bernoulli(ClassLikelihood):
    """Labels 0 or 1, with one logit per label (PRML 5.181). Several outputs are independent labels.

    P(y = 1 | output) = sigmoid(output). The output and the labels are both [n, C].

    Examples
    --------
    >>> model = lb.Model(lb.mlp(3, 10, 1, seed=0), lb.Bernoulli())
    >>> model.likelihood.distribution(torch.zeros(1, 1)).probs.item()
    0.5
    """

    one_logit_per_label = True

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Bernoulli(logits=output, validate_args=False)

    def target_shape(self, output: Tensor) -> torch.Size:
        return output.shape

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        y = match_axes(y, output.shape).to(output.dtype)
        if ((y != 0) & (y != 1)).any():
            raise ValueError(
                f"Bernoulli labels must be 0 or 1, but y holds {format_labels(y)}. Recode them (y > 0 does it "
                "for -1/+1), or use Categorical() for more than two classes."
            )
        return y

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return functional.logsigmoid(output * (2 * y - 1)).flatten(1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        sign = 2 * y - 1
        return sign * (-sign * output).sigmoid()

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt((output.sigmoid() * (-output).sigmoid()).sqrt())

    def class_table(self, probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return torch.stack([1 - probs.flatten(), probs.flatten()], 1), labels.flatten().long()

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return BernoulliMixture(self, means, covariances, calibration)


class BernoulliMixture(ClassMixture):
    """Each label is two classes, and P(y = 1) is sigmoid(a / sqrt(1 + pi s2 / 8)) (PRML 5.190)."""

    by_quadrature = ("variance_components", "quantile", "mutual_information")

    def row_numel(self, method: str) -> int:
        return 2 * super().row_numel(method)

    def _log_probs(self) -> Tensor:
        moderated = self._logits() * (1 + math.pi / 8 * self.component_variances()).rsqrt()
        return functional.logsigmoid(torch.stack([-moderated, moderated], -1))

    def _probs_at_nodes(self) -> Tensor:
        logits = self._sobol_outputs(self._logits())
        return torch.stack([-logits, logits], -1).sigmoid()
