"""Sums over rows that share their group's effects, or whose noise is correlated."""

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.distributions.transforms import identity_transform

from laplacebnn.dependence.conditioned import Conditioned, slopes_of
from laplacebnn.dependence.marginal import Node
from laplacebnn.dependence.predicting import Predictor
from laplacebnn.dependence.residuals import same
from laplacebnn.evidence.dof import satterthwaite
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.noise import has_gaussian_noise, target_transform
from laplacebnn.model.model import Model
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.sums import Gaussians, Question, Sum, Term


class DependentSum:
    """Adds up a question's derivatives at each node of h, whose differences give the degrees of freedom.

    An effect is the population's, so a new group's own departure counts only in a sum of targets.
    """

    def __init__(
        self, question: Question, predictor: Predictor, conditioned: Conditioned, model: Model, calibration: Calibration
    ) -> None:
        known = question.known
        if question.of_targets and conditioned.correlation is not None and known.position is None:
            raise ValueError("The noise is correlated, so a total depends on where the rows lie. Pass position=.")
        self._question = question
        self._predictor = predictor
        self._conditioned = conditioned
        self._model = model
        self._calibration = calibration
        position = known.position if question.of_targets else None
        self._codes, self._groups, self._position = predictor.read_links(len(known), known.group, position)
        self._sum = Sum(question)
        # By node: the derivatives by the effects [G, Q, k] and by the weights [Q, size], and the shift [Q].
        self._by_effects: list[ndarray] = []
        self._by_weights = self._shifts = np.zeros(())
        self._slopes: list[ndarray] = []

    def result(self) -> Gaussians:
        for term in self._question.terms():
            for part in term.in_batches(self._predictor.batches(InputBatches(self._model, term.x, False))):
                self._add(part)
        conditioned = self._conditioned
        of_targets = self._question.of_targets
        is_gaussian = has_gaussian_noise(self._model.likelihood)
        if is_gaussian:
            self._sum.noise = 0 * self._sum.noise
        found = self._sum.result(lambda gradients: gradients)
        variances = [
            conditioned.variance_of_sum(node, z, x, self._groups, of_targets)
            + (self._noise(node) if of_targets and is_gaussian else 0)
            for node, z, x in zip(conditioned.nodes, self._by_effects, self._by_weights)
        ]
        variance = variances[0] + found.variances[0].numpy() + (self._shifts**2).sum(0)
        dofs = satterthwaite(variance, slopes_of(variances))
        return Gaussians.equal(found.means, torch.from_numpy(variance)[None], torch.from_numpy(dofs))

    def _add(self, term: Term) -> None:
        conditioned = self._conditioned
        codes = self._codes[term.rows]
        used, local = np.unique(codes, return_inverse=True)
        groups = self._groups[codes]
        position = None if self._position is None else self._position[term.rows]
        count = self._predictor.components(self._groups)
        mixture = self._predictor.mixture(term.x, local, self._groups[used], position, count)
        mixture.calibration = UNCALIBRATED
        _, columns = self._predictor.linearised(term.x, local, self._groups[used])
        k = len(conditioned.layout.names)

        def pull(slopes: Tensor) -> Tensor:
            by_output = slopes[:, 0].cpu().numpy()
            self._by_effects = self._by_effects or [
                np.zeros((len(self._groups), len(slopes), k)) for _ in conditioned.nodes
            ]
            by_weights = []
            for node, by_effects in zip(conditioned.nodes, self._by_effects):
                left = conditioned.given_residuals(node, columns, groups, position)[1]
                np.add.at(by_effects, codes, np.einsum("qmc,mck->mqk", by_output, left[..., :k]))
                by_weights.append(np.tensordot(by_output, left[..., k:], 2))
            self._by_weights = self._by_weights + np.array(by_weights)
            of_means = conditioned.moments(columns, groups, position).slopes
            self._shifts = self._shifts + np.einsum("dmc,qmc->dq", of_means, by_output)
            if self._question.of_targets:
                self._slopes.append(by_output.sum(0))  # under Gaussian noise each sum has one output
            basis = self._calibration.at(term.x, mixture.means[0]).basis
            return torch.einsum("qmc,mck->qck", slopes[:, 0], basis).flatten(1)[:, None]

        self._sum.add(mixture, term, pull)

    def _noise(self, node: Node) -> ndarray:
        """Return the variance [C] that Gaussian noise gives each output's total."""
        conditioned = self._conditioned
        likelihood = self._model.likelihood
        slopes = np.concatenate(self._slopes)
        noise = likelihood.has_beta / node.betas
        if target_transform(likelihood) is not identity_transform:
            noise = np.expm1(noise)
        if conditioned.correlation is None:
            return noise * (slopes**2).sum(0)
        assert self._position is not None and conditioned.residuals is not None
        at_node = (conditioned.correlation, node.correlation, node.betas[0])
        return noise * sum(
            conditioned.residuals.variance_left(
                *at_node, self._groups[self._codes[rows]], self._position[rows], slopes[rows]
            )
            for rows in same(self._codes)
        )
