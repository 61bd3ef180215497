"""Infer the damping of an oscillator, u'' + damping u' + 4 u = 0, from noisy positions and a network that obeys it.

The network has two outputs: the position, and what is left of the equation. Measurements observe the first.
Collocation points observe the second to be 0, within a tolerance.
"""

import math

import torch
from torch import nn
from torch.distributions import LogNormal

import laplacebnn as lb

DAMPING = 0.6
NOISE = 0.05
TOLERANCE = 0.05


class Oscillator(nn.Module):
    def __init__(self):
        super().__init__()
        self.damping = nn.Parameter(torch.tensor(1.0, dtype=torch.float64))
        self.net = lb.mlp(1, (16,), 1, seed=0)

    def forward(self, t):
        t = t.requires_grad_()
        u = self.net(t)
        (velocity,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (acceleration,) = torch.autograd.grad(velocity.sum(), t, create_graph=True)
        return torch.cat([u, acceleration + self.damping * velocity + 4 * u], 1)


torch.manual_seed(0)
measured = 4 * torch.rand(25, dtype=torch.float64) - 2
positions = torch.exp(-DAMPING * measured / 2) * torch.cos(math.sqrt(4 - DAMPING**2 / 4) * measured)
collocation = torch.linspace(-2, 2, 20, dtype=torch.float64)

t = torch.cat([measured, collocation])[:, None]
values = torch.zeros(len(t), 2, dtype=torch.float64)
values[:25, 0] = positions + NOISE * torch.randn(25)
observed = torch.zeros_like(values)
observed[:25, 0] = observed[25:, 1] = 1
targets = lb.Targets(values, weight=observed, sigma=torch.tensor([NOISE, TOLERANCE]).expand_as(values))

# The damping keeps its own prior, and the evidence tunes the network's.
prior = lb.Prior(groups="layer", parameters={"damping": LogNormal(0.0, 1.0)})
posterior = lb.fit(lb.Model(Oscillator(), lb.Gaussian(math.inf), prior), (t, targets))
print(posterior)
damping = posterior.parameters()["damping"]
print("Quality factor:", posterior.derived(lambda damping: 2 / damping))
