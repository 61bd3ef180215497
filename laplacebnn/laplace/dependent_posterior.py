"""The result of the Laplace approximation for rows that depend on each other."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.errors import check_level
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.core.table import Table
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.labels import label_key
from laplacebnn.dependence.intervals import summarise_correlation
from laplacebnn.dependence.leaving_out import Deletions
from laplacebnn.dependence.predicting import Predictor
from laplacebnn.dependence.result import Dependence
from laplacebnn.dependence.sums import DependentSum
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.noise import has_gaussian_noise
from laplacebnn.prediction.left_out import LeftOut
from laplacebnn.prediction.parameters import ParameterTable
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.stacked import by_likelihood
from laplacebnn.prediction.sums import Gaussians, Question


class GroupTable(ParameterTable):
    """A row for each group, which its label finds in any spelling: 308, 308.0 or "308"."""

    def __init__(self, labels: list[Any], columns: Tensor) -> None:
        order = sorted(range(len(labels)), key=lambda index: (isinstance(labels[index], str), labels[index]))
        super().__init__([labels[index] for index in order], columns[:, order], "group")
        self._labels = {str(label): label for label in labels}

    def __getitem__(self, label: Any) -> dict[str, Any]:
        return super().__getitem__(self._labels.get(label_key(label), label))


class DependentPosterior(LaplacePosterior):
    """A `LaplacePosterior` of the weights that all rows share, with the groups' effects integrated out.

    Its `hyperparameters` also have the spreads between the groups and the correlation of the noise. Every error bar
    allows for their uncertainty, and has its own degrees of freedom.
    """

    kind = "dependent_laplace"
    has_dependent_rows = True

    def __init__(self, quadratic: LocalQuadratic, method: Any, info: FitInfo, dependence: Dependence) -> None:
        super().__init__(quadratic, method, info)
        self._dependence = dependence
        self._conditioned = dependence.conditioned

    @property
    def links(self) -> tuple[str, ...]:  # type: ignore[override]
        return self._conditioned.links

    @cached_property
    @torch.inference_mode(False)
    def _at_fitted_likelihood(self) -> LocalQuadratic:
        directions = torch.tensor(self._dependence.directions, device=self.model.device)
        return self.quadratic.widened(directions) if len(directions) else self.quadratic

    @differentiable()
    def hyperparameters(self, level: float = 0.95) -> Table:
        check_level("level", level)
        conditioned = self._conditioned
        names, columns = self._dependence.spreads.summarise(conditioned.layout, level)
        if (correlation := conditioned.correlation) is not None:
            point = conditioned.nodes[0].correlation
            names += correlation.names
            columns = np.hstack(
                [columns, summarise_correlation(correlation, point, self._dependence.correlation_root, level)]
            )
        own = super().hyperparameters(level)
        of_likelihood = np.array([list(row.values()) for row in own.values()]).reshape(-1, 4).T
        return ParameterTable([*names, *own], torch.from_numpy(np.hstack([columns, of_likelihood])))

    hyperparameters.__doc__ = LaplacePosterior.hyperparameters.__doc__

    def by_group(self, name: str, level: float = 0.95) -> Table:
        """Return a table, like that of `parameters`, of one parameter's value in each group.

        Parameters
        ----------
        name : str
            A parameter that varies by group, or one entry of it. Where none does, it is "offset".
        level : float
            The probability of each central interval.

        Returns
        -------
        Table
            `table[label][column]` is a float. A pooled value includes the mean, and so its uncertainty.

        Examples
        --------
        >>> y = lb.Targets([1.0, 1.2, 0.8, 3.1, 2.9, 3.0, 5.2, 4.8], group=list("aaabbbcc"))
        >>> model = lb.curve(lambda x, level: level + x, {"level": lb.Parameter(0.0, by_group="pooled")})
        >>> round(lb.fit(model, (np.zeros(8), y)).by_group("level")["c"]["estimate"], 1)
        5.0
        """
        check_level("level", level)
        conditioned = self._conditioned
        layout = conditioned.layout
        if name not in layout.names:
            known = f"Choose one of {layout.names}." if layout.names else "The fit was given no group."
            raise ValueError(f"{name!r} does not vary by group. {known}")
        index = layout.names.index(name)
        unit = np.zeros((1, 1, len(layout.names) + self.model.dim))
        unit[..., index] = 1
        estimates = conditioned.nodes[0].effects[:, index]
        if layout.weights and index < layout.n_pooled:
            unit[..., len(layout.names) + layout.weights[index]] = 1
            estimates = estimates + float(self.model.weights[layout.weights[index]])
        moments = conditioned.moments(
            np.repeat(conditioned.whitened(unit), len(estimates), 0), np.arange(len(estimates))
        )
        std = np.sqrt(moments.covariances[:, 0, 0] + (moments.slopes[..., 0] ** 2).sum(0))
        reach = std * special.stdtrit(moments.dof(with_noise=False), (1 + level) / 2)
        estimates, *ends = np.clip([estimates, estimates - reach, estimates + reach], *conditioned.ranges[:, index])
        return GroupTable(conditioned.labels, torch.from_numpy(np.stack([estimates, std, *ends])))

    def _linearised_predictive(self, x: Any, progress: bool, group: Any, position: Any) -> Predictive:
        likelihood = self.model.likelihood
        uncertainty = self.info.uncertainty
        weights, likelihoods, steps = [1.0], [likelihood], np.zeros((1, 0))
        if uncertainty is not None and not has_gaussian_noise(likelihood):
            # With these slopes, the shifts are the nodes' own steps in standard deviations.
            weights, likelihoods, shifts = replace(uncertainty, slopes=uncertainty.root.inverse().T).nodes(likelihood)
            steps = shifts.cpu().numpy()
        with differentiable():
            predictive, count = self._predictor(steps).predictive(x, group, position, progress)
        if len(weights) == 1:
            return predictive
        sets = [slice(node * count, (node + 1) * count) for node in range(len(weights))]
        return by_likelihood(predictive, sets, likelihoods, weights)

    def _predictor(self, steps: np.ndarray | None = None) -> Predictor:
        spread_dof = float(self._dependence.spreads.dofs.min(initial=math.inf))
        steps = np.zeros((1, 0)) if steps is None else steps
        return Predictor(self.quadratic, self._conditioned, self.calibration, spread_dof, steps)

    def sums(self, question: Question) -> Gaussians:
        model = self.quadratic.model
        return DependentSum(question, self._predictor(), self._conditioned, model, self.calibration).result()

    def left_out(self, data: Any) -> LeftOut:
        deletions = Deletions(self.quadratic, self._conditioned, self._predictor(), data)
        if "group" in self.links:
            return deletions.of_groups(lambda x: self.predictive(x, progress=False))
        return deletions.of_series()

    def _summary(self) -> tuple[str, dict[str, str]]:
        title, lines = super()._summary()
        conditioned = self._conditioned
        layout = conditioned.layout
        kinds = [
            f"{name} {'pooled' if place < layout.n_pooled else 'separate'}" for place, name in enumerate(layout.names)
        ]
        if conditioned.labels:
            lines["groups"] = f"{len(conditioned.labels):,}, with {', '.join(kinds[:8])}"
        if conditioned.correlation is not None:
            lines["correlation"] = f"{conditioned.correlation!r}{' within each group' * bool(conditioned.labels)}"
        return title, lines

    def _tuned_parameter_lines(self) -> dict[str, str]:
        return {}

    def _details(self) -> list[str]:
        table = self.hyperparameters()
        return [*super()._details(), *(["", *repr(table).split("\n")] if table else [])]

    def to_state(self) -> State:
        return super().to_state() | {"dependence": self._dependence.to_state()}

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        plain = LaplacePosterior.from_state(state, user_code)
        posterior = cls(plain.quadratic, plain.method, plain.info, Dependence.from_state(state["dependence"]))
        posterior.provenance.seconds = state["seconds"]
        return posterior
