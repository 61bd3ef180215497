"""Predictions that are conditioned on a row's group and position."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from scipy import special
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.runtime import progress_bar
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.data.links import LinkTable
from laplacebnn.dependence.checks import check_whole
from laplacebnn.dependence.conditioned import Conditioned
from laplacebnn.dependence.outputs import GroupedOutputs
from laplacebnn.likelihoods.classification import has_separate_labels
from laplacebnn.likelihoods.correlations import AR
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture, mixture_of
from laplacebnn.likelihoods.general.quadrature import sobol_normal
from laplacebnn.likelihoods.noise import has_gaussian_noise
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.predictive import Chunk, Predictive

#: A new group of a formula that is not linear in its effects is a mixture over this many groups.
COMPONENTS = 128
#: Each of those keeps this share of the effects' variance, linearised, so that the mixture's density is smooth.
KEPT_SHARE = 0.1


class Predictor:
    """Predicts from the mode `quadratic` and the posterior around it.

    Parameters
    ----------
    quadratic : LocalQuadratic
    conditioned : Conditioned
    calibration : Calibration
    spread_dof : float
        The degrees of freedom of the pooled effects' covariance.
    steps : ndarray [nodes, j]
        The prediction has a set of components for each of these steps along the first j directions of h.
    """

    def __init__(
        self,
        quadratic: LocalQuadratic,
        conditioned: Conditioned,
        calibration: Calibration,
        spread_dof: float,
        steps: ndarray,
    ) -> None:
        self._quadratic = quadratic
        self._model = quadratic.model
        self._conditioned = conditioned
        self._calibration = calibration
        self._spread_dof = spread_dof
        self._steps = steps

    def predictive(self, x: Any, group: Any, position: Any, progress: bool) -> tuple[Predictive, int]:
        """Return the prediction, and the number of components in each set."""
        inputs = InputBatches(self._model, x, grad_enabled=False)
        batches = list(self.batches(inputs))
        codes, known, positions = self.read_links(sum(map(count_rows, batches)), group, position)
        count = self.components(known)
        chunks = []
        done = 0
        for batch in progress_bar("Predicting", progress, batches, unit=" batches"):
            own = slice(done, done + count_rows(batch))
            used, local = np.unique(codes[own], return_inverse=True)
            at = None if positions is None else positions[own]
            chunks.append(Chunk.of(self.mixture(batch, local, known[used], at, count)))
            done = own.stop
        return Predictive(self._model.likelihood, chunks, inputs.example_output[:1], progress), count

    def batches(self, inputs: InputBatches) -> Iterator[Inputs]:
        conditioned = self._conditioned
        width = len(conditioned.layout.names) + self._model.dim
        row_numel = inputs.row_numel + inputs.n_outputs * 8 * width + width * len(conditioned.layout.names)
        if conditioned.residuals is not None and not conditioned.residuals.is_markov:
            row_numel += int(np.diff(conditioned.residuals.starts).max()) // 16
        return inputs.batches(row_numel)

    def read_links(self, rows: int, group: Any, position: Any) -> tuple[ndarray, ndarray, ndarray | None]:
        """Return the code [N] of each row's label, the fit's group for each code or else -1, and any positions."""
        conditioned = self._conditioned
        links = LinkTable.read(rows, group, position)
        codes = np.zeros(rows, dtype=np.int64) if links.group is None else links.group.numpy()
        known = conditioned.find(links.labels) if links.labels else np.array([-1 if conditioned.labels else 0])
        positions = None if links.position is None else links.position.numpy()
        self._check(links, known[codes], positions)
        return codes, known, positions

    def components(self, groups: ndarray) -> int:
        """Return the number of components in each set, for rows of these groups."""
        return 1 if self._conditioned.is_linear or (groups >= 0).all() else COMPONENTS

    def linearised(self, x: Inputs, codes: ndarray, groups: ndarray) -> tuple[ndarray, ndarray]:
        """Return the output [m, C] and its `whitened` derivatives. `codes` and `groups` are as in `mixture`."""
        conditioned = self._conditioned
        outputs = GroupedOutputs(self._quadratic.curvature.jacobians, conditioned.layout, x, codes, conditioned.axes)
        output, columns = outputs(self._model.weights, conditioned.nodes[0].effects[groups] * (groups >= 0)[:, None])
        return output, conditioned.whitened(columns)

    def _check(self, links: LinkTable, groups: ndarray, position: ndarray | None) -> None:
        conditioned = self._conditioned
        if conditioned.layout.separate and (groups < 0).any():
            raise ValueError(
                f"Row {int(groups.argmin())} is of no group that the fit saw, and {conditioned.layout.names[-1]!r} is "
                'separate, so it has no value there. Pass group= with a known label, or make it by_group="pooled".'
            )
        if position is None or conditioned.correlation is None:
            return
        if conditioned.residuals is None:
            raise ValueError(
                "A prediction at a position is conditioned on the training rows, which this posterior was saved or "
                "pickled without. Save it with lb.save(post, path, rows=True), or leave position out."
            )
        if position.shape[1] != conditioned.residuals.position.shape[1]:
            dimensions = conditioned.residuals.position.shape[1]
            raise ValueError(f"position has {position.shape[1]} columns, but it had {dimensions} in the fit.")
        if isinstance(conditioned.correlation, AR):
            check_whole(position)

    def mixture(
        self, x: Inputs, codes: ndarray, groups: ndarray, position: ndarray | None, count: int
    ) -> OutputMixture:
        """Return the mixture of a batch. `codes` [m] index its `groups`, of which a new one is -1."""
        conditioned = self._conditioned
        model = self._model
        best = conditioned.nodes[0]
        outputs = GroupedOutputs(self._quadratic.curvature.jacobians, conditioned.layout, x, codes, conditioned.axes)
        effects = best.effects[groups] * (groups >= 0)[:, None]
        output, columns = outputs(model.weights, effects)
        moments = conditioned.moments(conditioned.whitened(columns), groups[codes], position)
        means = (output + moments.shift)[None]
        covariances = moments.covariances[None]
        if count > 1:
            means, covariances = self._over_new_groups(outputs, effects, groups < 0, codes, means, covariances)
        paired, rest = np.split(moments.slopes, [self._steps.shape[1]])
        means = (means + np.tensordot(self._steps, paired, 1)[:, None]).reshape(-1, *output.shape)
        covariances = np.tile(covariances + np.einsum("dma,dmb->mab", rest, rest), (len(self._steps), 1, 1, 1))

        def as_tensor(values: ndarray) -> Tensor:
            return torch.from_numpy(values).to(model.device)

        blocks = as_tensor(covariances)[:, :, None]
        if has_separate_labels(model.likelihood):
            blocks = blocks[:, :, 0].diagonal(dim1=2, dim2=3)[..., None, None]
        mixture = mixture_of(model.likelihood, as_tensor(means).to(model.dtype), blocks)
        if self._calibration.corrects_rows:
            mixture = mixture.corrected(self._calibration.at(x, mixture.means[0]))
        if has_gaussian_noise(model.likelihood):
            mixture.betas = as_tensor(1 / moments.noise)[None].expand(len(means), -1, -1)
            # What the widening adds beyond the range is no estimate, so it has no tails.
            added = (mixture.component_variances()[0] - as_tensor(np.einsum("mcc->mc", covariances[0]))).cpu().numpy()
            noise = moments.noise * model.likelihood.has_beta + added
            mixture.calibration = Calibration(dof=as_tensor(moments._replace(noise=noise).dof(with_noise=True)))
        return mixture

    def _over_new_groups(
        self,
        outputs: GroupedOutputs,
        effects: ndarray,
        is_new: ndarray,
        codes: ndarray,
        means: ndarray,
        covariances: ndarray,
    ) -> tuple[ndarray, ndarray]:
        """Return `COMPONENTS` means and covariances, in which each new group has other effects."""
        conditioned = self._conditioned
        best = conditioned.nodes[0]
        size = len(best.spread)
        noise = sobol_normal(size, CPU).numpy()[: COMPONENTS // 2]
        noise = np.concatenate([noise, -noise]) @ np.linalg.inv(np.linalg.cholesky(noise.T @ noise / len(noise))).T
        values, vectors = np.linalg.eigh(best.spread)
        # The spread is an estimate, so its Gaussian is widened to the 95% interval of a Student-t.
        factor = special.stdtrit(self._spread_dof, 0.975) / special.ndtri(0.975)
        draws = factor * noise @ (vectors * np.sqrt((1 - KEPT_SHARE) * values.clip(min=0))).T
        means, covariances = (np.repeat(own, COMPONENTS, 0) for own in (means, covariances))
        for mean, covariance, draw in zip(means, covariances, draws):
            output, columns = outputs(self._model.weights, effects + draw * is_new[:, None])
            # Where a draw leaves the formula's domain, the typical group stands in.
            rows = is_new[codes] & np.isfinite(output.sum(1) + columns.sum((1, 2)))
            z, x = np.split(conditioned.whitened(columns)[rows], [size], 2)
            mean[rows] = output[rows]
            covariance[rows] = KEPT_SHARE * z @ best.spread @ z.swapaxes(1, 2) + x @ best.covariance @ x.swapaxes(1, 2)
        return means, covariances
