"""A wide layer of fixed random features: a Gaussian process in weight space (Rahimi and Recht 2007)."""

import math

import torch
from scipy import special
from torch import Tensor, nn
from torch.distributions import Distribution, LogNormal

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.random import integers, seeded
from laplacebnn.networks.defaults import NETWORK, Defaults


@torch.no_grad()
def _start_from(module: "Wide", x_mean: Tensor, x_std: Tensor, y_mean: Tensor | float) -> dict[str, Distribution]:
    """Set the hyperparameters to suit data with these moments, and return their hyperpriors by name."""
    module.center.copy_(x_mean)
    # Distances grow with the root of the number of inputs, and so does the median length scale (Hvarfner et al. 2024).
    module.scales.copy_(len(x_std) ** 0.5 * x_std.where(x_std > 0, x_mean.abs().where(x_mean != 0, 1)))
    module.output.bias.copy_(y_mean)
    return {"scales": LogNormal(module.scales.double().log(), scale=1.5)}


class Wide(nn.Module):
    """Sines and cosines of fixed random frequencies, and a linear output layer whose weights alone are inferred.

    Attributes
    ----------
    scales : Parameter [inputs]
        Each input's length scale. A very long one switches its input off.
    output : Linear
        Its bias is the value to which predictions return far from the data.
    """

    #: Its features need no scaling, and hyperpriors keep alpha and beta determined on few rows. Beyond the inputs'
    #: range its variance returns to the prior's, and needs no widening.
    laplacebnn_defaults = Defaults(
        learn=("scales", "output.bias"), start=_start_from, checks=NETWORK.checks - {"small columns", "range"}
    )
    center: Tensor
    frequencies: Tensor

    def __init__(self, frequencies: Tensor, outputs: int) -> None:
        super().__init__()
        inputs, pairs = frequencies.shape
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("center", frequencies.new_zeros(inputs))
        self.scales = nn.Parameter(frequencies.new_full((inputs,), inputs**0.5), requires_grad=False)
        self.output = nn.utils.skip_init(
            nn.Linear, 2 * pairs, outputs, dtype=frequencies.dtype, device=frequencies.device
        )
        self.output.weight.data.zero_()
        self.output.bias.requires_grad_(False).zero_()

    def phases(self, x: Tensor) -> Tensor:
        if x.shape[-1] != len(self.scales):
            raise ValueError(f"x has {x.shape[-1]} column(s), but this wide network takes {len(self.scales)}.")
        return ((x - self.center) / self.scales) @ self.frequencies

    def of_phases(self, phases: Tensor) -> Tensor:
        # A sine beside each cosine gives every input exactly the same prior variance, 1 / alpha.
        return self.output(torch.cat([phases.cos(), phases.sin()], -1) / math.sqrt(phases.shape[-1]))

    def forward(self, x: Tensor) -> Tensor:
        return self.of_phases(self.phases(x))


def wide(inputs: int, outputs: int, features: int = 1024, seed: int | None = 0) -> nn.Module:
    """Build a network for few rows: a wide layer of fixed random features, with a length scale for each input.

    It is a Gaussian process with a Matérn kernel, so its error bars return to the prior far from the data. A Laplace
    fit learns `scales`, and the bias, by the evidence. It needs no standardised data.

    The output is W [cos z, sin z] / sqrt(features / 2) + b, where z is x / scales, centred, times random frequencies.

    Parameters
    ----------
    inputs, outputs : int
        The outputs share the length scales.
    features : int
        The width, rounded up to an even number. Keep it well above the number of rows that the function needs.
    seed : int or None
        Fixes the features, and leaves torch's global generator as it was.

    Returns
    -------
    torch.nn.Module
        It maps float64 inputs [n, inputs] to [n, outputs]. Only W is inferred.

    Examples
    --------
    >>> lb.Model(lb.wide(2, 1, features=64)).weights.shape
    torch.Size([64])
    """
    for name, count in (("inputs", inputs), ("outputs", outputs), ("features", features)):
        check_count(name, count)
    # Drawing the frequencies takes about four copies of them, which are half as many as the features.
    needed = 8.0 * features * (2 * (inputs + 1) + outputs)
    check_memory(needed, CPU, f"A wide network with features={features:,}", "Lower features.")
    with seeded(seed, CPU), torch.device(CPU):
        sobol = torch.quasirandom.SobolEngine(inputs + 1, scramble=True, seed=int(integers(2**31)))
        levels = sobol.draw((features + 1) // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    # The kernel's spectrum is a Student-t. Sobol points cover it more evenly than random ones.
    dof = 5.0  # twice the smoothness of the Matérn 5/2 kernel
    chi_square = torch.from_numpy(special.chdtri(dof, levels[:, :1].numpy()))
    frequencies = torch.special.ndtri(levels[:, 1:]) * (dof / chi_square).sqrt()
    return Wide(frequencies.T.contiguous().to(torch.get_default_device()), outputs)
