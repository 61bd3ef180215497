"""What the likelihoods for classes share. The network outputs logits."""

import math
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor, distributions

from laplacebnn.core.messages import abridged
from laplacebnn.core.random import redirected
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture


class ClassLikelihood(Likelihood):
    """The base class of `Bernoulli` and `Categorical`."""

    is_classification = True
    #: Whether each logit is a label of its own, with the two classes 0 and 1.
    one_logit_per_label = False

    def counted(self, y: Tensor) -> Tensor:
        """Return which labels count towards the likelihood, as booleans in the shape of `y`."""
        return torch.ones_like(y, dtype=torch.bool)

    @abstractmethod
    def class_table(self, probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Flatten `probs` [..., classes] and `labels` to [n, classes] and [n], keeping the labels that count."""

    def without_idle_shift(self, change: Tensor, output: Tensor) -> Tensor:
        """Return a `change` in the logits `output`, both [..., C], less any part that moves no probability."""
        return change

    def weighted_class_table(self, probs: Tensor, y: Targets) -> tuple[Tensor, Tensor, Tensor]:
        """Return `class_table`, and the weight [n] of each label."""
        labels = y.values
        return *self.class_table(probs, labels), y.entry_weights[self.counted(labels)].double()

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return ClassMixture(self, means, covariances, calibration)


class ClassMixture(OutputMixture):
    """Class probabilities, averaged over the logits by quadrature. A row may have several labels.

    The library's own likelihoods replace the average by MacKay's moderated output.
    """

    likelihood: ClassLikelihood
    by_quadrature = (*OutputMixture.by_quadrature, "probs", "sample")

    def _logits(self) -> Tensor:
        return self.calibration.temperature * self.means

    def _log_probs(self) -> Tensor:
        """Return the log probability of each class under each component, [M, n, ..., classes]."""
        return self._probs_at_nodes().unflatten(0, (-1, len(self.means))).mean(0).log()

    def _probs_at_nodes(self) -> Tensor:
        """Return the probabilities [S, n, ..., classes] at quasi-random logits."""
        logits = self._sobol_outputs(self._logits())
        distribution: Any = self.likelihood.distribution(logits.flatten(0, 1))
        probs = distribution.probs.unflatten(0, (len(logits), -1))
        return torch.stack([1 - probs, probs], -1) if self.likelihood.one_logit_per_label else probs

    def _reported(self, by_class: Tensor) -> Tensor:
        """Return the part of a table [..., classes] that the user sees."""
        return by_class[..., 1] if self.likelihood.one_logit_per_label else by_class

    def probs(self) -> Tensor:
        return self._reported(self._log_probs().exp().mean(0))

    def mean(self) -> Tensor:
        return self.probs()

    def variance_components(self) -> Tensor:
        # The moderated p fixes the total, p (1 - p). Quadrature says only how it divides.
        probs = self.probs().double()
        nodes = self._reported(self._probs_at_nodes())
        between = nodes.var(0, correction=0)
        within = (nodes * (1 - nodes)).mean(0)
        share = between / (between + within).clamp(min=1e-300)
        return (probs * (1 - probs))[..., None] * torch.stack([share, 1 - share], -1)

    def log_prob(self, y: Tensor) -> Tensor:
        return self._log_prob_of_labels(y, self.likelihood.counted(y))

    def log_prob_of_targets(self, y: Targets) -> Tensor:
        return self._log_prob_of_labels(y.values, self.likelihood.counted(y.values) & (y.entry_weights > 0))

    def _log_prob_of_labels(self, y: Tensor, counted: Tensor) -> Tensor:
        log_probs = self._log_probs()
        labels = (y.long() * counted).expand(log_probs.shape[:-1])
        of_labels = log_probs.gather(-1, labels[..., None])[..., 0].where(counted, 0)
        of_rows = of_labels.reshape(*log_probs.shape[:2], -1).sum(2)
        return of_rows.logsumexp(0) - math.log(len(log_probs))

    def quantile(self, level: float) -> Tensor:
        nodes = self._reported(self._probs_at_nodes())
        return nodes.kthvalue(math.ceil(level * len(nodes)), 0).values

    def sample(self, count: int) -> Tensor:
        log_probs = self._of_components(self._log_probs(), self._draw_components(count))
        with redirected():
            labels = distributions.Categorical(logits=log_probs).sample().transpose(0, 1)
        return labels.to(self.means.dtype) if self.likelihood.one_logit_per_label else labels

    def entropy(self) -> Tensor:
        return _entropy(self._log_probs().exp().mean(0)[None])[0]

    def mutual_information(self) -> Tensor:
        nodes = self._probs_at_nodes()
        information = _entropy(nodes.mean(0)[None])[0] - _entropy(nodes).mean(0)
        return information.clamp(min=0).minimum(self.entropy().double())


def _entropy(probs: Tensor) -> Tensor:
    """Return the entropy [S, n] of probabilities [S, n, ..., classes], summed over a row's labels."""
    return -(probs * probs.clamp(min=torch.finfo(probs.dtype).tiny).log()).flatten(2).sum(2)


def format_labels(labels: Tensor) -> str:
    """List the distinct labels, for an error message."""
    return abridged(f"{value:g}" for value in labels.double().unique().tolist())


def has_separate_labels(likelihood: Likelihood) -> bool:
    """Return whether each output is the logit of a label of its own."""
    return isinstance(likelihood, ClassLikelihood) and likelihood.one_logit_per_label
