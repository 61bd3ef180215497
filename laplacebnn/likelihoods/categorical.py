"""One of several classes by the softmax, and the moderated probabilities."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.classification import ClassLikelihood, ClassMixture, format_labels
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture

#: Beyond this many classes, as in a vocabulary, each is compared only with this many of the likeliest.
MOST_PAIRED_CLASSES = 4096
LIKELIEST_CLASSES = 16
_LN_2 = math.log(2)


@loadable_option
@dataclass(frozen=True, kw_only=True)
class Categorical(ClassLikelihood):
    """One of C classes, by the softmax of C logits. Targets are indices from 0, or one-hot rows.

    P(y = k | output) = exp(output_k) / sum_j exp(output_j). For an output [n, C] the indices are [n].

    Parameters
    ----------
    ignore_index : int
        A label that marks a row, token or pixel as not counted.
    class_dim : int, optional
        The axis of the output that holds the classes: -1 for [rows, tokens, C], 1 for [rows, C, H, W].
        By default it is read from the shape of the targets.

    Examples
    --------
    >>> model = lb.Model(lb.mlp(3, 10, 4, seed=0), lb.Categorical())
    >>> model.likelihood.distribution(torch.zeros(1, 4)).probs.numpy().round(2)
    array([[0.25, 0.25, 0.25, 0.25]]...)
    """

    ignore_index: int = -100
    class_dim: int | None = None

    def distribution(self, output: Tensor) -> Distribution:
        return distributions.Categorical(logits=output, validate_args=False)

    def bind(self, output: Tensor, y: Tensor) -> Likelihood:
        if output.ndim == 2 and output.shape[1] < 2:
            raise ValueError("Categorical needs one output per class. For a single logit, use Bernoulli().")
        if output.ndim == 2 or self.class_dim is not None:
            return self
        classes_last = y.shape[1:] == output.shape[1:-1]
        classes_first = y.shape[1:] == output.shape[2:]
        if classes_last == classes_first:
            raise ValueError(
                f"Outputs of shape {tuple(output.shape[1:])} and labels of shape {tuple(y.shape[1:])} do not "
                "show which axis holds the classes. Pass Categorical(class_dim=1) or class_dim=-1."
            )
        return replace(self, class_dim=-1 if classes_last else 1)

    def target_shape(self, output: Tensor) -> torch.Size:
        return output.shape[:-1]

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        classes = output.shape[-1]
        axis = self.class_dim if self.class_dim is not None and output.ndim > 2 else -1
        if y.ndim == output.ndim and y.shape[axis] == 1:
            y = y.squeeze(axis)
        elif y.ndim == output.ndim:
            y = _labels_of_one_hot(y.movedim(axis, -1).double(), classes)
        labels = y.long()
        out_of_range = ((labels < 0) | (labels >= classes)) & (labels != self.ignore_index)
        if ((labels != y) | out_of_range).any():
            raise ValueError(
                f"The network has {classes} outputs, so labels must be whole numbers from 0 to {classes - 1}, "
                f"but y holds {format_labels(y)}. Recode them, or change the number of outputs."
            )
        if type(self).log_prob is Likelihood.log_prob and not self.counted(labels).all():
            raise ValueError(
                f"y holds the ignore_index {self.ignore_index}, which the distribution of {type(self).__name__} "
                "cannot skip. Override log_prob too, or drop those rows."
            )
        return labels

    def counted(self, y: Tensor) -> Tensor:
        return y != self.ignore_index

    def log_probs(self, output: Tensor, y: Tensor) -> Tensor:
        counted = self.counted(y)
        return output.log_softmax(-1).gather(-1, (y * counted)[..., None]).squeeze(-1).where(counted, 0)

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return Categorical.log_probs(self, output, y).reshape(len(y), -1).sum(1)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        counted = self.counted(y)[..., None]
        minus_probs = output.softmax(-1).mul_(counted).neg_()
        return minus_probs.scatter_add_(-1, y[..., None] * counted, counted.to(output.dtype))

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        probs = output.softmax(-1).reshape(len(y), -1, output.shape[-1])
        return SoftmaxSqrt(probs, self.counted(y).reshape(len(y), -1))

    def without_idle_shift(self, change: Tensor, output: Tensor) -> Tensor:
        return change - (output.softmax(-1) * change).sum(-1, keepdim=True)

    def class_table(self, probs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        probs = probs.flatten(0, -2)
        labels = labels.flatten()
        counted = self.counted(labels)
        return probs[counted], labels[counted]

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return CategoricalMixture(self, means, covariances, calibration)


def _labels_of_one_hot(y: Tensor, classes: int) -> Tensor:
    if y.shape[-1] != classes or ((y != 0) & (y != 1)).any() or (y.sum(-1) != 1).any():
        raise ValueError(
            f"y has {y.shape[-1]} columns, but its rows are not one-hot over the network's {classes} "
            "classes. Pass class indices, or use Bernoulli() for several labels per row."
        )
    return y.argmax(-1)


class SoftmaxSqrt(HessianSqrt):
    """B with BB' = diag(p) - pp' at each position. That matrix has rank C - 1, so B has C - 1 directions.

    `probs` is [rows, positions, C]. Each position's B is multiplied by its entry of `scales` [rows, positions].
    """

    def __init__(self, probs: Tensor, scales: Tensor) -> None:
        self._probs = probs
        self._scales = scales.to(probs)[..., None]
        self.count = probs.shape[1] * (probs.shape[2] - 1)

    def dense(self) -> Tensor:
        eye = torch.eye(self.count, dtype=self._probs.dtype, device=self._probs.device)
        return self.mix(eye.expand(len(self._probs), -1, -1))

    def mix(self, coefficients: Tensor) -> Tensor:
        # A Householder reflection takes the first C - 1 axes to a basis orthogonal to sqrt(p).
        sqrt_p = self._probs.sqrt()[:, None]
        coefficients = coefficients.unflatten(2, (sqrt_p.shape[2], -1))
        along = (coefficients * sqrt_p[..., :-1]).sum(-1, keepdim=True)
        reflected = torch.cat([coefficients - along * sqrt_p[..., :-1] / (1 + sqrt_p[..., -1:]), -along], -1)
        return (sqrt_p * self._scales[:, None] * reflected).flatten(2)

    def scaled(self, factors: Tensor) -> HessianSqrt:
        return SoftmaxSqrt(self._probs, self._scales[..., 0] * factors.reshape(self._probs.shape)[..., 0])

    def by_position(self, positions: int) -> HessianSqrt:
        probs = self._probs.reshape(len(self._probs) * positions, -1, self._probs.shape[2])
        return SoftmaxSqrt(probs, self._scales.reshape(probs.shape[:2]))

    def matvec(self, vectors: Tensor) -> Tensor:
        weighted = self._probs * vectors.view(self._probs.shape) * self._scales.square()
        return (weighted - self._probs * weighted.sum(-1, keepdim=True)).flatten(1)

    def total(self) -> Tensor:
        probs = (self._probs * self._scales).transpose(0, 1)
        total = torch.block_diag(*-(probs.mT @ probs))
        total.diagonal().copy_(self.diagonal().sum(0))
        return total

    def diagonal(self) -> Tensor:
        return (1 - self._probs).mul_(self._probs).mul_(self._scales.square()).flatten(1)


def pairwise_log_probs(logits: Tensor, covariance: Tensor) -> Tensor:
    """Return ln p_k, with p_k proportional to 1 / sum_i exp(-(a_k - a_i) / sqrt(1 + pi var(a_k - a_i) / 8)).

    For two classes this is MacKay's rule (PRML 5.190). `logits` is [..., C], and `covariance` is [..., C, C], or
    [..., C] for the variances alone.
    """
    joint = covariance.ndim > logits.ndim
    variances = covariance.diagonal(dim1=-2, dim2=-1) if joint else covariance
    half = _LN_2**2 * (0.5 + math.pi / 8 * variances)
    if logits.shape[-1] > MOST_PAIRED_CLASSES:
        return _against_likeliest(logits, half)
    moderation = half[..., None] + half[..., None, :]
    if joint:
        moderation.sub_(covariance, alpha=_LN_2**2 * math.pi / 4)
    # The differences are in bits, because exp2 is quicker than exp.
    differences = (logits[..., None, :] - logits[..., None]).mul_(moderation.clamp_(min=_LN_2**2).rsqrt_())
    # Each sum has the term 1, so it needs no shift by the largest term unless it overflows.
    log_sums = differences.exp2().sum(-1).log()
    if not math.isfinite(log_sums.detach().sum()):
        log_sums = (differences * _LN_2).logsumexp(-1)
    return (-log_sums).log_softmax(-1)


def rivals(classes: int) -> int:
    """Return the number of classes that `pairwise_log_probs` compares each one with."""
    return LIKELIEST_CLASSES if classes > MOST_PAIRED_CLASSES else classes


def _against_likeliest(logits: Tensor, half: Tensor) -> Tensor:
    """Return `pairwise_log_probs` with its sum over the likeliest classes alone, which is exact at no variance."""
    top_logits, top = logits.topk(LIKELIEST_CLASSES)
    log_sums = torch.full_like(logits, -torch.inf)
    for logit, own_half in zip(top_logits.split(1, -1), half.gather(-1, top).split(1, -1)):
        log_sums = log_sums.logaddexp((logit - logits) * (_LN_2 * (half + own_half).rsqrt()))
    return (-log_sums).log_softmax(-1)


class CategoricalMixture(ClassMixture):
    """The softmax, moderated by the variance of each difference of two logits."""

    by_quadrature = ("variance_components", "quantile", "mutual_information")

    def row_numel(self, method: str) -> int:
        # The pairwise differences are counted 16 times over, so that a batch of them stays in the cache.
        pairs = 1 if self.covariances is None else 16 * rivals(self.means.shape[-1])
        return max(super().row_numel(method), pairs * self.means[:, 0].numel())

    def _log_probs(self) -> Tensor:
        logits = self._logits()
        if self.covariances is None:
            return logits.log_softmax(-1)
        shape = logits.shape if self.covariances.shape[-1] == 1 else (*logits.shape, -1)
        return pairwise_log_probs(logits, self.covariances.reshape(shape))

    def _probs_at_nodes(self) -> Tensor:
        return self._sobol_outputs(self._logits()).softmax(-1)
