"""The networks of likelihood-free VI, and what each is trained to maximise.

The paper's ratio is split by the chain rule, ln p(x, z | theta) / m(x) q(z | x, theta) =
ln p(x | theta) / m(x) + ln p(z | x, theta) / q(z | x, theta). The second term's mean is minus a KL divergence, which
the local posterior drives to zero. Only the first reaches q(theta), so the second's noise is not multiplied by N.
"""

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import logsigmoid

from laplacebnn.model.mlp import mlp
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.simulation import Simulations, centre_and_scale

WIDTH, FEATURES = 64, 24
#: Each simulated x is also paired with this many thetas that did not produce it.
CONTRASTS = 8


def _network(inputs: int, outputs: int) -> nn.Sequential:
    return mlp(inputs, (WIDTH, WIDTH), outputs, activation="silu", dtype=torch.float32)


def unit_whitening(size: int, dense: bool = False) -> Whitening:
    ones = torch.ones(size, dtype=torch.float64)
    return Whitening(0 * ones, ones.diag() if dense else ones)


class Ratio(nn.Module):
    """r(x, theta) = statistics(x) . coefficients(u), where u is theta in the proposal's units.

    A sum of r over the data then needs only the summed statistics, so it has no minibatch noise.
    """

    def __init__(self, size: int, columns: int) -> None:
        super().__init__()
        self.axes = unit_whitening(columns)
        self.of_x, self.of_u = _network(columns, 1 + 2 * size + FEATURES), _network(size, 1 + FEATURES)

    def statistics(self, x: Tensor) -> Tensor:
        learned = self.of_x(self.axes.inverse(x).asinh().to(next(self.parameters()).dtype))
        return torch.cat([learned, torch.ones_like(learned[:, :1])], 1)

    def coefficients(self, u: Tensor) -> Tensor:
        u = u.to(next(self.parameters()).dtype)
        return torch.cat([torch.ones_like(u[:, :1]), u, (u.square() - 1) / 4, self.of_u(u)], 1)

    def objective(self, x: Tensor, u: Tensor) -> Tensor:
        """Minus the logistic loss of telling simulated pairs from shuffled ones."""
        rows = len(x) // CONTRASTS * CONTRASTS
        left, right = (part[:rows].unflatten(0, (-1, CONTRASTS)) for part in (self.statistics(x), self.coefficients(u)))
        logits = left @ right.roll(1, 0).mT
        return logsigmoid((left * right).sum(-1)).mean() + logsigmoid(-logits).mean()


class LocalSampler(nn.Module):
    """The implicit q(z | x, theta): a linear regression, plus a network of noise in the units of its residual."""

    slopes: Tensor

    def __init__(self, size: int, columns: int, latent: int) -> None:
        super().__init__()
        self.given, self.residual = unit_whitening(size + columns), unit_whitening(latent)
        self.register_buffer("slopes", torch.zeros(size + columns, latent, dtype=torch.float64))
        self.net = _network(size + columns + latent, latent)

    def standardise(self, pilot: Simulations) -> None:
        self.given = centre_and_scale(torch.cat([pilot.points, pilot.x], 1))
        inputs = self._inputs(pilot.points, pilot.x)
        design, axes = torch.cat([inputs, torch.ones_like(inputs[:, :1])], 1), centre_and_scale(pilot.z)
        z = axes.inverse(pilot.z)
        # Far rows count for less, or one draw from a heavy tail would set the slopes.
        weights = (10 + inputs.square().mean(1, keepdim=True) + z.square().mean(1, keepdim=True)).rsqrt()
        self.slopes = torch.linalg.lstsq(design * weights, z * weights, driver="gelsd").solution[:-1] * axes.root
        self.residual = centre_and_scale(pilot.z - inputs @ self.slopes)

    def _inputs(self, points: Tensor, x: Tensor) -> Tensor:
        return self.given.inverse(torch.cat([points, x], 1))

    def _draw(self, context: Tensor) -> Tensor:
        noise = context.new_empty(len(context), self.slopes.shape[1]).normal_()
        return noise + self.net(torch.cat([context, noise], 1))

    def forward(self, points: Tensor, x: Tensor) -> Tensor:
        inputs = self._inputs(points, x)
        return inputs @ self.slopes + self.residual(self._draw(inputs.asinh().float()).double())

    def new_ratio(self) -> nn.Module:
        return _network(sum(self.slopes.shape), 1)

    def objective(self, ratio: nn.Module, batch: Simulations) -> Tensor:
        """For the ratio, minus the logistic loss. For the sampler, the mean ratio at its draws with the ratio fixed.

        The sampler also gains the energy score, which has the same optimum and keeps the two from circling it.
        """
        inputs = self._inputs(batch.points, batch.x)
        context, real = inputs.asinh().float(), self.residual.inverse(batch.z - inputs @ self.slopes).float()
        drawn, again = self._draw(context.repeat(2, 1)).chunk(2)
        simulated, sampled = (torch.cat([context, z.asinh()], 1) for z in (real, drawn))
        logistic = logsigmoid(ratio(simulated)).mean() + logsigmoid(-ratio(sampled.detach())).mean()
        fixed = {name: parameter.detach() for name, parameter in ratio.named_parameters()}
        gain = functional_call(ratio, fixed, sampled).mean()
        energy = (drawn - again).norm(dim=1) - (drawn - real).norm(dim=1) - (again - real).norm(dim=1)
        surrogate = gain + energy.mean()
        return logistic + surrogate - surrogate.detach()
