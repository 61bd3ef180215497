"""The error bars of named parameters under the Laplace approximation."""

import math

import numpy as np
import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.random import seeded, uniform
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.curvature.truncation import TruncatedGaussian
from laplacebnn.prediction.parameters import DerivedFunction, NamedValues, defined_draws, flattened, summarise_draws
from laplacebnn.priors.product import as_product

#: The step of a derived quantity's differences, in standard deviations.
STEP = 1e-3
#: The draws that check its interval.
CHECKING_DRAWS = 2000


class NamedMarginal:
    """The named parameters' posterior: a Student-t of `dof` degrees of freedom in their coordinates, within bounds."""

    def __init__(self, quadratic: LocalQuadratic, dof: float) -> None:
        precision = quadratic.precision
        assert isinstance(precision, NamedPrecision) and quadratic.prior_expansion is not None
        self._model = quadratic.model
        self._named = as_product(quadratic.model.weight_prior)
        self._gaussian = precision.named_gaussian
        self._dof = dof
        #: A square root [K, size] of the covariance of the values, to first order.
        self._root = quadratic.prior_expansion.tangent @ self._gaussian.root

    def _by_name(self, entries: Tensor) -> NamedValues:
        return self._model.function.with_constants(self._named.split(entries), self._model.weights)

    def _named_values(self, points: Tensor) -> NamedValues:
        return self._by_name(self._named.laplace.constrain(points)[0])

    def draws(self, count: int) -> NamedValues:
        """Return draws [about count, ...] of each named parameter, which are the same on every call."""
        gaussian = self._gaussian
        with seeded(0, self._model.device):
            if self._dof == math.inf:
                return self._named_values(gaussian.points(gaussian.noise(count)))
            # A Student-t is a Gaussian of random scale. Stratified scales each take an equal share of the draws.
            strata = 1 if count < 100 else 100
            levels = (torch.arange(strata) + uniform(torch.ones(()).double().to("cpu"), strata)).numpy() / strata
            scales = np.sqrt(self._dof / special.chdtri(self._dof, levels)).tolist()
            parts = [TruncatedGaussian(gaussian.center, s * gaussian.root, gaussian.low, gaussian.high) for s in scales]
            return self._named_values(torch.cat([part.points(part.noise(-(-count // strata))) for part in parts]))

    def _interval(self, level: float) -> Tensor:
        """Return the ends [2, size] of each coordinate's interval. Beside a bound, it reaches to the estimate."""
        gaussian = self._gaussian
        bounds = (torch.stack([gaussian.low, gaussian.high]) - gaussian.center) / gaussian.std
        first, last = special.stdtr(self._dof, bounds.cpu().numpy())  # at an infinite dof, that of a Gaussian
        z = special.stdtrit(self._dof, first + (last - first) * np.array([[1 - level], [1 + level]]) / 2)
        z = np.stack([z[0].clip(max=0), z[1].clip(min=0)])
        return (gaussian.center + gaussian.std * gaussian.std.new_tensor(z)).clamp(gaussian.low, gaussian.high)

    def summarise(self, level: float) -> tuple[list[str], Tensor]:
        """Return the name of each entry, and its estimate, standard deviation and interval [4, entries]."""
        coordinates = self._named.laplace
        estimate = self._model.weights[self._named.indices].double()
        std = self._root.norm(dim=1)
        # Between two bounds, no spread is wider than that of the uniform prior.
        std[coordinates.positions] = std[coordinates.positions].minimum((coordinates.high - coordinates.low) / 12**0.5)
        ends = coordinates.constrain(self._interval(level))[0].sort(0).values
        names, columns = flattened(self._by_name(torch.stack([estimate, std, *ends])))
        columns = columns.cpu()
        is_free = torch.tensor([name in set(self._named.entry_names) for name in names], device="cpu")
        columns[1, ~is_free] = 0
        if coordinates.n_scalars < len(estimate):
            # An entry of a simplex depends on several coordinates, so its interval is read from draws.
            joint = {name for prior in self._named.priors if prior.on_simplex for name in prior.entry_names}
            entries = [index for index, name in enumerate(names) if name in joint]
            columns[2:, entries] = summarise_draws(flattened(self.draws(10 * CHECKING_DRAWS))[1], level)[2:, entries]
        return names, columns

    def correlations(self) -> tuple[list[str], Tensor]:
        """Return the names of the K free entries, and their correlations [K, K]."""
        rows = self._root / self._root.norm(dim=1, keepdim=True)
        return self._named.entry_names, rows @ rows.T

    def summarise_derived(self, function: DerivedFunction, level: float) -> Tensor:
        """Return the estimate, standard deviation and interval [4, n] of a derived quantity.

        The standard deviation is the delta method's. The interval's ends are the function's values along the direction
        in which it changes fastest, so a monotone function of one parameter has exactly the image of that one's
        interval. Where draws show this to be wrong, as at a turning point of the function, they give both.
        """
        gaussian = self._gaussian

        def at(noise: Tensor) -> Tensor:
            return function(self._named_values(gaussian.points(noise.to(gaussian.center))))

        steps = STEP * torch.ones_like(gaussian.center).diag()
        (estimate,) = at(0 * steps[:1])
        if not estimate.isfinite().all():
            raise ValueError("The function is NaN or infinite at the parameters' estimates.")
        # On a bound only one of the two steps moves its parameter, and the draws then take over.
        gradient = (at(steps) - at(-steps)) / (2 * STEP)
        std = gradient.norm(dim=0)
        reach = float(special.stdtrit(self._dof, (1 + level) / 2)) * (gradient / std).nan_to_num(0).T
        lower = at(-reach).diagonal()
        upper = at(reach).diagonal()
        drawn = summarise_draws(defined_draws(function(self.draws(CHECKING_DRAWS))), level)
        tolerance = 0.12 * (drawn[3] - drawn[2])  # by which an end may differ from that of the draws
        holds = ((lower - drawn[2]).abs() <= tolerance) & ((upper - drawn[3]).abs() <= tolerance)
        from_draws = torch.stack([estimate, drawn[1], drawn[2].minimum(estimate), drawn[3].maximum(estimate)])
        return torch.stack([estimate, std, lower, upper]).where(holds, from_draws)
