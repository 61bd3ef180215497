"""Choosing where to measure next, by the information that it would bring (MacKay 1992)."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import batch_rows, cache_rows, check_memory
from laplacebnn.core.posterior import Posterior
from laplacebnn.core.random import permutation, seeded
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.prediction.measurements import Measurements

#: Beyond this many covariances between candidates and targets, a fixed random sample of the targets stands for all.
MOST_COVARIANCES = 2**24


def _half_log_det(matrices: Tensor) -> Tensor:
    """Return ln det / 2 of positive matrices [..., K, K]."""
    determinants = matrices[..., 0, 0] if matrices.shape[-1] == 1 else torch.linalg.det(matrices)
    return determinants.clamp(min=1e-16).log() / 2


def _identity_plus(matrices: Tensor) -> Tensor:
    return matrices + torch.ones_like(matrices[..., 0]).diag_embed()


def _inverse_root(matrices: Tensor) -> Tensor:
    """Return W [..., K, K] with W'W the pseudo-inverse of these covariances."""
    if matrices.shape[-1] == 1:
        return matrices.rsqrt().where(matrices > 0, 0)
    variances, directions = torch.linalg.eigh(matrices)
    # A direction with hardly any variance, as the sum of the logits has, is known already.
    return variances.rsqrt().where(variances > 1e-10 * variances[..., -1:], 0)[..., None] * directions.mT


class _Design:
    """The posterior of one model as measurements are planned. It needs none of their results.

    Each plan lowers A^-1 by U'U, for a U [K, P]. That is a pivoted Cholesky factorisation, kept in weight space.
    """

    def __init__(self, candidates: Measurements, picks: int) -> None:
        self._candidates = candidates
        self._covariances = candidates.covariances.clone()
        rows = picks * candidates.covariances.shape[1]
        self._downdates = self._covariances.new_empty(rows, candidates.jacobians[0].size)
        self._count = 0

    def gains(self) -> Tensor:
        """Return what each candidate would tell about the weights, in nats: half the rise in ln det A."""
        covariances = _identity_plus(self._covariances)
        return _half_log_det(covariances) if covariances.shape[1] == 1 else covariances.slogdet()[1] / 2

    def plan(self, index: int) -> tuple[Tensor, Tensor]:
        """Allow for a measurement of this candidate. Return its U, and G U' [N, K, K] of every candidate."""
        row = self._candidates.row(index)
        earlier = self._downdates[: self._count]
        solved = self._candidates.solve(row) - row @ earlier.T @ earlier
        downdate = _inverse_root(_identity_plus(solved @ row.T)) @ solved
        self._downdates[self._count : self._count + len(row)] = downdate
        self._count += len(row)
        shared = self._candidates.jvp(downdate)
        self._covariances -= shared * shared if len(row) == 1 else shared @ shared.mT
        return downdate, shared


class _TargetedDesign(_Design):
    """A design whose gain is the mean information about the outputs at each of T target inputs."""

    def __init__(self, candidates: Measurements, targets: Measurements, picks: int) -> None:
        super().__init__(candidates, picks)
        device = self._covariances.device
        width = self._covariances.shape[1]
        with seeded(0, device):
            self._chosen = permutation(len(targets), device)[: _most_targets(candidates)].sort().values
        self._targets = targets
        self._target_covariances = targets.covariances[self._chosen]
        #: The covariance [N, K, T K] of each candidate with each target.
        self._cross = self._covariances.new_empty(len(candidates), width, len(self._chosen) * width)
        first = candidates.jacobians[0]
        step = batch_rows(max(4 * first.size, 64 * first.rows, 4 * len(candidates) * width), device)
        done = 0
        for group in self._chosen.split(max(1, step // width)):
            for rows in torch.cat([targets.row(index) for index in group.tolist()]).split(step):
                self._cross[:, :, done : done + len(rows)] = candidates.jvp(candidates.solve(rows))
                done += len(rows)

    def gains(self) -> Tensor:
        width = self._cross.shape[1]
        of_targets = _inverse_root(self._target_covariances)
        step = cache_rows(self._cross[0].numel(), self._cross.device)
        gains = []
        for cross, own in zip(self._cross.split(step), _inverse_root(_identity_plus(self._covariances)).split(step)):
            if width == 1:  # the squared correlation of the measurement with a target is all that counts
                unexplained = (1 - (cross[:, 0] * own[:, 0] * of_targets.flatten()).square_())[..., None, None]
            else:
                correlations = torch.einsum("nktc,tdc->ntkd", (own @ cross).unflatten(2, (-1, width)), of_targets)
                unexplained = _identity_plus(-correlations.mT @ correlations)
            gains.append(-_half_log_det(unexplained).mean(1))
        return torch.cat(gains)

    def plan(self, index: int) -> tuple[Tensor, Tensor]:
        downdate, shared = super().plan(index)
        by_target = self._targets.jvp(downdate)[self._chosen]
        of_targets = by_target.flatten(0, 1)
        self._cross.view(-1, len(of_targets)).addmm_(shared.flatten(0, 1), of_targets.T, alpha=-1)
        self._target_covariances -= by_target @ by_target.mT
        return downdate, shared


def _most_targets(candidates: Measurements) -> int:
    width = candidates.covariances.shape[1]
    return max(64 // width, MOST_COVARIANCES // (len(candidates) * width**2), 1)


def _check_size(members: Sequence[Measurements], picks: int, targets: int) -> None:
    """Refuse the designs of a committee that memory cannot hold all at once."""
    device = members[0].covariances.device
    downdates = sum(picks * own.covariances.shape[1] * own.jacobians[0].size for own in members)
    check_memory(8 * downdates, device, f"A batch of {picks:,} picks", "Pick fewer at a time.")
    # Each design has its own covariances and those with the targets. One at a time makes a few more, and the
    # Jacobians and the work on them take about as much again.
    covariances = sum(own.covariances.numel() * (2 + min(targets, _most_targets(own))) for own in members)
    needed = 8 * downdates + 16 * (covariances + 8 * members[0].covariances.numel())
    check_memory(needed, device, f"Choosing among {len(members[0]):,} candidates", "Pass fewer candidates or targets.")


def greedy_picks(designs: Sequence[tuple[float, _Design]], count: int) -> Iterator[tuple[int, float]]:
    """Yield the index and the gain of each best remaining candidate, under a weighted committee of designs."""
    picked: list[int] = []
    for _ in range(count):
        gains = torch.stack([weight * design.gains() for weight, design in designs]).sum(0).nan_to_num(0)
        gains[picked] = -torch.inf
        picked.append(int(gains.argmax()))
        yield picked[-1], float(gains[picked[-1]])
        for _, design in designs:
            design.plan(picked[-1])


def designs_of(fitted: Any, candidates: Any, count: int, targets: Any) -> list[tuple[float, _Design]]:
    """Return a design for each model that `fitted` holds, with its weight."""
    source = getattr(fitted, "linearised", fitted)
    if not hasattr(source, "measurements"):
        raise TypeError(f"select needs a Laplace posterior or a fitted estimator, not a {type(fitted).__name__}.")
    if isinstance(fitted, Posterior):
        fitted.require_independent_rows("select")
    weighted = source.measurements(candidates)
    available = len(weighted[0][1])
    if count > available:
        raise ValueError(f"n is {count:,}, but there are only {available:,} candidates. Pick at most that many.")
    members = [own for _, own in weighted]
    if targets is None:
        _check_size(members, count, 0)
        return [(weight, _Design(own, count)) for weight, own in weighted]
    at_targets = weighted if targets is candidates else source.measurements(targets)
    _check_size(members, count, len(at_targets[0][1]))
    return [(weight, _TargetedDesign(own, wanted, count)) for (weight, own), (_, wanted) in zip(weighted, at_targets)]


@differentiable()
def select(fitted: Any, candidates: Any, n: int, targets: Any = None, *, progress: bool = True) -> Any:
    """Choose the n candidates whose measurement would tell the most. Each pick allows for the earlier picks.

    A candidate's gain is ln det(I + G A^-1 G') / 2, where G is the Jacobian of its outputs in units of the noise. For
    one output it is ln(1 + beta g'A^-1 g) / 2. A pick adds G'G to A, which needs no target and no new fit.

    Parameters
    ----------
    fitted : a Laplace posterior, or a fitted estimator
        A committee's gain is the weighted mean of its members'.
    candidates : inputs, as for `predictive`
        Time and memory grow in proportion to them.
    n : int
        How many to pick.
    targets : inputs, optional
        Choose what best informs the outputs at these inputs. To predict a pool well, pass the pool itself. By default
        the picks inform the weights as a whole, which draws them to the edges of the inputs. Where candidates times
        targets pass 16 million, a sample of the targets stands for all.
    progress : bool
        Show a bar once the work has lasted more than a moment.

    Returns
    -------
    Tensor if `candidates` is one, and otherwise an array
        n distinct indices into `candidates`, best first.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> candidates = torch.tensor([[0.0], [0.5], [3.0], [-2.0]])
    >>> lb.select(post, candidates, 2)
    tensor([2, 3])
    """
    check_count("n", n)
    picks = greedy_picks(designs_of(fitted, candidates, n, targets), n)
    rows = torch.tensor([index for index, _ in progress_bar("Selecting", progress, picks, total=n)], device="cpu")
    return rows.to(candidates.device) if isinstance(candidates, Tensor) else rows.numpy()
