"""The networks of likelihood-free VI, and what each is trained to maximise.

With m(x) the marginal of the simulations, the paper's ratio is split by the chain rule:

    ln [p(x, z | theta) / m(x) q(z | x, theta)] = ln [p(x | theta) / m(x)] + ln [p(z | x, theta) / q(z | x, theta)].

The second term's mean is minus a KL divergence, which the local posterior drives to zero. Only the first term reaches
q(theta), so the second's noise is not multiplied by the number of rows.
"""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import logsigmoid

from laplacebnn.core.random import normal
from laplacebnn.networks.mlp import mlp
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.simulation import Simulations, robust_whitening

HIDDEN_UNITS = 64
#: The learned features of theta, beside the linear and quadratic ones.
FEATURES = 24
#: Each simulated x is also paired with this many thetas that did not produce it.
CONTRASTS = 8
#: The most frequencies at which r reads each column of x, and the most over all the columns.
COLUMN_FREQUENCIES = 8
TOTAL_FREQUENCIES = 24


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return mlp(inputs, (HIDDEN_UNITS, HIDDEN_UNITS), outputs, activation="silu", dtype=torch.float32)


def unit_whitening(size: int, dense: bool = False) -> Whitening:
    """Return the identity map as a `Whitening`, to stand in until the real one is known or loaded."""
    ones = torch.ones(size, dtype=torch.float64)
    return Whitening(torch.zeros_like(ones), ones.diag() if dense else ones)


class Ratio(nn.Module):
    """The log ratio r(x, theta) = statistics(x) . coefficients(u), where u is theta whitened by the proposal.

    A sum of r over the data then needs only the summed statistics, so it has no minibatch noise.
    """

    def __init__(self, size: int, columns: int) -> None:
        super().__init__()
        self.x_whitening = unit_whitening(columns)
        self._frequencies = min(COLUMN_FREQUENCIES, TOTAL_FREQUENCIES // columns)
        self.x_net = _network(columns * (1 + 2 * self._frequencies), 1 + 2 * size + FEATURES)
        self.u_net = _network(size, 1 + FEATURES)

    def _inputs(self, x: Tensor) -> Tensor:
        """Return the standardised columns of x, with sines and cosines of them.

        A shape parameter shows in the fine detail of a density, which a network of x alone is very slow to resolve.
        """
        columns = self.x_whitening.inverse(x).asinh().to(next(self.parameters()).dtype)
        frequencies = torch.arange(1, self._frequencies + 1).to(columns) * math.pi / 2
        phases = (columns.tanh()[:, :, None] * frequencies).flatten(1)
        return torch.cat([columns, phases.sin(), phases.cos()], 1)

    def statistics(self, x: Tensor) -> Tensor:
        """Return the statistics [S, K] of rows x [S, columns]. The last is the constant 1."""
        learned = self.x_net(self._inputs(x))
        return torch.cat([learned, torch.ones_like(learned[:, :1])], 1)

    def coefficients(self, u: Tensor) -> Tensor:
        """Return the coefficients [S, K] at u [S, size]: a constant, and linear, quadratic and learned features."""
        u = u.to(next(self.parameters()).dtype)
        return torch.cat([torch.ones_like(u[:, :1]), u, (u.square() - 1) / 4, self.u_net(u)], 1)

    def objective(self, x: Tensor, u: Tensor) -> Tensor:
        """Return minus the logistic loss of telling simulated pairs (x, u) from shuffled ones."""
        rows = len(x) // CONTRASTS * CONTRASTS
        statistics = self.statistics(x)
        coefficients = self.coefficients(u)
        statistics = statistics[:rows].unflatten(0, (-1, CONTRASTS))
        coefficients = coefficients[:rows].unflatten(0, (-1, CONTRASTS))
        # Each group of x meets every u of the group before it.
        shuffled_logits = statistics @ coefficients.roll(1, 0).mT
        simulated_logits = (statistics * coefficients).sum(-1)
        return logsigmoid(simulated_logits).mean() + logsigmoid(-shuffled_logits).mean()


class LocalSampler(nn.Module):
    """The implicit q(z | x, theta): a linear regression on (theta, x), plus a network that turns noise into residuals.

    Attributes
    ----------
    given, residual : Whitening
        These standardise (theta, x) and the regression's residual.
    slopes : Tensor [size + columns, latent]
        The regression's coefficients.
    """

    slopes: Tensor

    def __init__(self, size: int, columns: int, latent: int) -> None:
        super().__init__()
        self.given = unit_whitening(size + columns)
        self.residual = unit_whitening(latent)
        self.register_buffer("slopes", torch.zeros(size + columns, latent, dtype=torch.float64))
        self.net = _network(size + columns + latent, latent)

    def fit_regression(self, pilot: Simulations) -> None:
        """Fit the linear part and both standardisations to some simulations."""
        self.given = robust_whitening(torch.cat([pilot.points, pilot.x], 1))
        inputs = self._inputs(pilot.points, pilot.x)
        design = torch.cat([inputs, torch.ones_like(inputs[:, :1])], 1)
        z_whitening = robust_whitening(pilot.z)
        z = z_whitening.inverse(pilot.z)
        # Far rows count for less, or one draw from a heavy tail would set the slopes.
        weights = (10 + inputs.square().mean(1, keepdim=True) + z.square().mean(1, keepdim=True)).rsqrt()
        solution = torch.linalg.lstsq(design * weights, z * weights, driver="gelsd").solution
        self.slopes = solution[:-1] * z_whitening.scale
        self.residual = robust_whitening(pilot.z - inputs @ self.slopes)

    def _inputs(self, points: Tensor, x: Tensor) -> Tensor:
        return self.given.inverse(torch.cat([points, x], 1))

    def _draw_residual(self, context: Tensor) -> Tensor:
        noise = normal(context, len(context), self.slopes.shape[1])
        return noise + self.net(torch.cat([context, noise], 1))

    def forward(self, points: Tensor, x: Tensor) -> Tensor:
        """Draw z [S, latent] for unconstrained thetas [S, size] and rows x [S, columns]."""
        inputs = self._inputs(points, x)
        return inputs @ self.slopes + self.residual(self._draw_residual(inputs.asinh().float()).double())

    def new_ratio(self) -> nn.Module:
        """Return an untrained network of (theta, x, z), to estimate ln [p(z | x, theta) / q(z | x, theta)]."""
        return _network(sum(self.slopes.shape), 1)

    def objective(self, ratio: nn.Module, batch: Simulations) -> Tensor:
        """Return one objective that trains both `ratio` and the sampler. Its value is minus the ratio's logistic loss.

        The sampler maximises the mean ratio at its own draws, with the ratio held fixed. It also gains the energy
        score, which has the same optimum and keeps the two networks from circling it.
        """
        inputs = self._inputs(batch.points, batch.x)
        context = inputs.asinh().float()
        real = self.residual.inverse(batch.z - inputs @ self.slopes).float()
        drawn, redrawn = self._draw_residual(context.repeat(2, 1)).chunk(2)
        simulated = torch.cat([context, real.asinh()], 1)
        generated = torch.cat([context, drawn.asinh()], 1)
        ratio_objective = logsigmoid(ratio(simulated)).mean() + logsigmoid(-ratio(generated.detach())).mean()

        frozen = {name: parameter.detach() for name, parameter in ratio.named_parameters()}
        mean_ratio = functional_call(ratio, frozen, generated).mean()
        energy_score = (drawn - redrawn).norm(dim=1) - (drawn - real).norm(dim=1) - (redrawn - real).norm(dim=1)
        sampler_objective = mean_ratio + energy_score.mean()
        return ratio_objective + sampler_objective - sampler_objective.detach()
