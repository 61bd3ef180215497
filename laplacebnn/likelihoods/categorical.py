"""Likelihoods for classes. The network outputs logits."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, distributions
from torch.nn import functional

from laplacebnn.likelihoods.base import Likelihood, fit_axes
from laplacebnn.likelihoods.hessian_sqrt import DiagonalSqrt, HessianSqrt, SoftmaxSqrt


def _describe(labels: Tensor) -> str:
    values = [f"{value:g}" for value in labels.double().unique().tolist()]
    return ", ".join(values if len(values) <= 6 else [*values[:3], "...", *values[-2:]])


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """Labels 0 or 1, with one logit per label (PRML 5.181). Several outputs are independent labels."""

    def distribution(self, output: Tensor) -> distributions.Distribution:
        return distributions.Bernoulli(logits=output, validate_args=False)

    def target_shape(self, output: Tensor) -> torch.Size:
        return output.shape

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        y = fit_axes(y, output.shape).to(output.dtype)
        if ((y != 0) & (y != 1)).any():
            raise ValueError(
                f"Bernoulli labels must be 0 or 1, but y holds {_describe(y)}. Recode them (y > 0 does it "
                "for -1/+1), or use Categorical() for more than two classes."
            )
        return y

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        return functional.logsigmoid(output * (2 * y - 1)).flatten(1).sum(1)

    def root(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt((output.sigmoid() * (-output).sigmoid()).sqrt())


@dataclass(frozen=True, kw_only=True)
class Categorical(Likelihood):
    """One of C classes, by the softmax of C logits. Targets are indices from 0, or one-hot rows.

    Parameters
    ----------
    ignore_index : int
        A label that marks a row, token or pixel as not counted.
    class_dim : int, optional
        The axis of the output that holds the classes: -1 for [rows, tokens, C], 1 for [rows, C, H, W].
        By default it is read from the shape of the targets.
    """

    ignore_index: int = -100
    class_dim: int | None = None

    def distribution(self, output: Tensor) -> distributions.Distribution:
        return distributions.Categorical(logits=output, validate_args=False)

    def adapted(self, output: Tensor, y: Tensor) -> Likelihood:
        if output.ndim == 2 and output.shape[1] < 2:
            raise ValueError("Categorical needs one output per class. For a single logit, use Bernoulli().")
        if output.ndim == 2 or self.class_dim is not None:
            return self
        last, first = y.shape[1:] == output.shape[1:-1], y.shape[1:] == output.shape[2:]
        if last == first:
            raise ValueError(
                f"Outputs of shape {tuple(output.shape[1:])} and labels of shape {tuple(y.shape[1:])} do not "
                "show which axis holds the classes. Pass Categorical(class_dim=1) or class_dim=-1."
            )
        return replace(self, class_dim=-1 if last else 1)

    def target_shape(self, output: Tensor) -> torch.Size:
        return output.shape[:-1]

    def targets(self, y: Tensor, output: Tensor) -> Tensor:
        classes = output.shape[-1]
        axis = self.class_dim if self.class_dim is not None and output.ndim > 2 else -1
        if y.ndim == output.ndim and y.shape[axis] == 1:
            y = y.squeeze(axis)
        elif y.ndim == output.ndim:
            y = y.movedim(axis, -1).double()
            if y.shape[-1] != classes or ((y != 0) & (y != 1)).any() or (y.sum(-1) != 1).any():
                raise ValueError(
                    f"y has {y.shape[-1]} columns, but its rows are not one-hot over the network's {classes} "
                    "classes. Pass class indices, or use Bernoulli() for several labels per row."
                )
            y = y.argmax(-1)
        labels = y.long()
        if ((labels != y) | (((labels < 0) | (labels >= classes)) & (labels != self.ignore_index))).any():
            raise ValueError(
                f"The network has {classes} outputs, so labels must be whole numbers from 0 to {classes - 1}, "
                f"but y holds {_describe(y)}. Recode them, or change the number of outputs."
            )
        return labels

    def log_prob(self, output: Tensor, y: Tensor) -> Tensor:
        counted = y != self.ignore_index
        picked = output.log_softmax(-1).gather(-1, (y * counted)[..., None]).squeeze(-1)
        return picked.where(counted, 0).reshape(len(y), -1).sum(1)

    def root(self, output: Tensor, y: Tensor) -> HessianSqrt:
        probs = output.softmax(-1).reshape(len(y), -1, output.shape[-1])
        return SoftmaxSqrt(probs, (y != self.ignore_index).reshape(len(y), -1))
