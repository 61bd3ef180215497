"""The results of many curves."""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy import ndarray

from laplacebnn.core.checks import fixed_direction
from laplacebnn.core.errors import warn
from laplacebnn.core.memory import cache_rows
from laplacebnn.core.posterior import Immutable, summary
from laplacebnn.core.saving.serialize import PickleOnly, State, Stateful, UserCode, restore
from laplacebnn.curvature.truncation import MASS_DRAWS, TruncatedGaussian, are_near
from laplacebnn.data.targets import Targets
from laplacebnn.each.batches import FIRST_DOUBT, VERDICTS, Results
from laplacebnn.each.reading import CurveData
from laplacebnn.fitting import fit
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates, all_coordinates, likelihood_values
from laplacebnn.model.model import Model
from laplacebnn.priors.named import entry_names
from laplacebnn.priors.product import as_product


def estimated_coordinates(model: Model, method: Laplace) -> LikelihoodCoordinates:
    """Return the coordinates of those of the likelihood's parameters that the method estimates."""
    names = [name for name in model.likelihood.hyperparameters() if method.tune and name not in method.tune.fixed]
    return LikelihoodCoordinates(model.likelihood, names, model.device)


def checksums(y: Targets) -> ndarray:
    """Return a number [b] that changes with each curve's targets."""
    values = y.values.flatten(1).double().nan_to_num(0, 0, 0)
    return (values @ (2 + fixed_direction(values[0]))).cpu().numpy()


class CurveFits(Immutable, Stateful):
    """The fits of many curves, as `fit_each` returns them. `fits[i]` is the whole posterior of curve i.

    Attributes
    ----------
    estimate, std : dict of str to array [curves, ...]
        Each parameter's value at the mode, and its standard deviation. Both are NaN for a curve with no mode.
    verdict : array of str [curves]
        A failure is "invalid data", "too few points", "constant", "not converged" or "undetermined". A doubt is
        "poor fit", "on a bound" or "far from Gaussian". All others are "ok".
    converged : array of bool [curves]
        Whether the verdict is no failure.
    hyperparameters : dict of str to array [curves, ...]
        The likelihood's own parameters, such as "noise", which is a standard deviation, or "dispersion".
    log_evidence : array [curves]
    model : Model
    """

    kind = "curve_fits"

    def __init__(
        self,
        model: Model,
        method: Laplace,
        results: Results,
        labels: Any,
        data: CurveData | None = None,
        first: int = 0,
    ) -> None:
        self.model = model
        self._method = method
        self._results = results
        self._labels = labels
        self._data = data
        #: The index of the first curve of `data`.
        self._first = first

    @classmethod
    def of_shards(cls, model: Model, method: Laplace, shards: Sequence[Any], rank: int, data: CurveData | None) -> Self:
        """Join each process's results and labels, or None if it had no curves. `data` is that of this `rank`."""
        if not any(shards):
            raise ValueError("Every shard is empty, so there are no curves. Pass at least one on some rank.")
        results, (labels, *others) = zip(*filter(None, shards))
        joined = results[0] if len(results) == 1 else Results(*map(np.concatenate, zip(*results)))
        labels = None if any(own is None for own in (labels, *others)) else labels.append(others) if others else labels
        return cls(model, method, joined, labels, data, sum(len(own[0].verdict) for own in shards[:rank] if own))

    def __len__(self) -> int:
        return len(self._results.verdict)

    def _by_name(self, table: ndarray) -> dict[str, ndarray]:
        """Return a table [curves, P] by parameter, with the values of the fixed ones."""
        named = self.model.named_values(torch.from_numpy(table).to(self.model.device))
        return {name: values.detach().cpu().numpy().copy() for name, values in named.items()}

    @cached_property
    def estimate(self) -> dict[str, ndarray]:
        return self._by_name(self._results.weights)

    @cached_property
    def std(self) -> dict[str, ndarray]:
        free = self.model.weight_prior.names
        return {name: own if name in free else 0 * own for name, own in self._by_name(self._results.std).items()}

    @cached_property
    def verdict(self) -> ndarray:
        return np.array(VERDICTS, dtype=object)[self._results.verdict]

    @cached_property
    def converged(self) -> ndarray:
        return self._results.verdict >= FIRST_DOUBT

    @cached_property
    def hyperparameters(self) -> dict[str, ndarray]:
        points = torch.from_numpy(self._results.likelihood).to(self.model.device)
        estimated = estimated_coordinates(self.model, self._method).named_values(points)
        values = likelihood_values(self.model.likelihood, len(self)) | estimated
        return {name: own.cpu().numpy().copy() for name, own in values.items()}

    @property
    def log_evidence(self) -> ndarray:
        """That of each curve, [curves]. A flat prior without two bounds leaves it undefined, and it then warns."""
        if reason := self.model.why_no_evidence:
            warn(f"{reason} These numbers do not compare one formula with another.")
        return self._log_evidence

    @cached_property
    def _log_evidence(self) -> ndarray:
        """With the mass inside the bounds, which takes longer than the fit where several are near."""
        results = self._results
        if not results.root.size:
            return results.log_evidence.copy()
        coordinates = as_product(self.model.weight_prior).laplace
        bounds = (coordinates.low, coordinates.high)
        centers = coordinates.unconstrain(torch.from_numpy(results.weights).to(self.model.device))[0]
        roots = torch.from_numpy(results.root).to(centers)
        patterns, groups = are_near(centers, roots.norm(dim=2), *bounds).unique(dim=0, return_inverse=True)
        log_masses = centers.new_zeros(len(self))
        for group in patterns.any(1).nonzero()[:, 0].tolist():
            step = cache_rows(coordinates.size * (MASS_DRAWS if patterns[group].sum() > 1 else 1), centers.device)
            for index in (groups == group).nonzero()[:, 0].split(step):
                log_masses[index] = TruncatedGaussian(centers[index], roots[index], *bounds).log_masses()
        return results.log_evidence + log_masses.cpu().numpy()

    def to_frame(self) -> Any:
        """Return one row for each curve. This needs pandas.

        Returns
        -------
        pandas.DataFrame
            Each parameter with its "_std", the likelihood's parameters, the log evidence if it is defined,
            "converged" and "verdict". If Y was a data frame, the rows have its index.
        """
        import pandas

        columns: list[tuple[str, ndarray]] = []
        for name, values in self.estimate.items():
            pairs = zip(values.reshape(len(self), -1).T, self.std[name].reshape(len(self), -1).T)
            for entry, (estimate, std) in zip(entry_names(name, torch.Size(values.shape[1:])), pairs):
                columns += [(entry, estimate), (f"{entry}_std", std)]
        entries = [column for own in self.hyperparameters.values() for column in own.reshape(len(self), -1).T]
        columns += zip(all_coordinates(self.model.likelihood).row_names, entries)
        if not self.model.why_no_evidence:
            columns.append(("log_evidence", self._log_evidence))
        names, arrays = zip(*columns, ("converged", self.converged), ("verdict", self.verdict))
        index = pandas.RangeIndex(len(self), name="curve") if self._labels is None else self._labels
        # A parameter may have the name of another column.
        return pandas.DataFrame(dict(enumerate(arrays)), index=index).set_axis(names, axis=1)

    def __getitem__(self, index: int) -> LaplacePosterior:
        """Return the posterior that `fit` gives one curve, with its intervals, predictions and warnings."""
        index = range(len(self))[operator.index(index)]
        if self._data is None or not 0 <= index - self._first < self._data.count:
            raise ValueError(
                f"The points of curve {index} are not at hand, since the fits were loaded, or another process holds "
                "them. Call lb.fit on them, with fits.model."
            )
        x, y = self._data.one(index - self._first, self.model.device)
        checksum = checksums(y.map(lambda tensor: tensor[None]))[0]
        if not np.isclose(checksum, self._results.checksum[index], rtol=1e-9, atol=0):
            raise ValueError("Y has been changed since fit_each was called. Call it again, or pass it a copy of Y.")
        weights = self._results.weights[index]
        model = self.model.replace(weights=weights) if np.isfinite(weights).all() else self.model
        return fit(model, (x, y), self._method, progress=False)

    def tally(self) -> str:
        """Return how many curves have each verdict, in words."""
        totals = np.bincount(self._results.verdict, minlength=len(VERDICTS))
        return ", ".join(f"{total:,} {verdict}" for total, verdict in zip(totals[::-1], VERDICTS[::-1]) if total)

    def __repr__(self) -> str:
        lines = {"verdicts": self.tally()}
        for name, values in self.estimate.items() if self.converged.any() else ():
            low, median, high = np.quantile(values[self.converged], [0.05, 0.5, 0.95])
            std = np.median(self.std[name][self.converged])
            lines[repr(name)] = f"median {median:.4g}, 90% from {low:.4g} to {high:.4g}, median std {std:.2g}"
        return summary(f"{len(self):,} fits of {self.model.description}", lines)

    def to_state(self) -> State:
        # The checksums are sums of the targets, and are of use only beside them.
        results = self._results._replace(checksum=np.zeros(0))
        entries = {"model": self.model.to_state(), "method": self._method, "results": list(results)}
        labels = None if self._labels is None else [str(label) for label in self._labels]
        return super().to_state() | entries | {"names": labels, "labels": PickleOnly(self._labels)}

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        labels = state.get("labels", state["names"])
        return cls(restore(state["model"], user_code), state["method"], Results(*state["results"]), labels)
