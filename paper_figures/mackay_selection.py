"""MacKay 1992: what a measurement would tell about the whole interpolant, and about its value at one point."""

import numpy as np
import torch
from torch import nn

import laplacebnn as lb
from paper_figures.style import BLUE, VERMILION, claim, panels, save

NOISE = 0.1
TARGET = 1.25


class RadialBasis(nn.Module):
    def forward(self, x):
        return torch.exp(-0.5 * ((x - torch.linspace(-4, 5, 100, dtype=x.dtype)) / 0.5) ** 2)


rng = np.random.default_rng(0)
x = np.r_[rng.uniform(-2, 0, 14), rng.uniform(2.2, 3, 7)]
y = np.sin(2 * x) + rng.normal(0, NOISE, 21)
network = nn.Sequential(RadialBasis(), nn.Linear(100, 1, bias=False, dtype=torch.float64))
post = lb.fit(
    lb.Model(network, lb.Gaussian(NOISE**-2), lb.Prior(1.0)), (x, y), lb.Laplace(tune=lb.Evidence(fixed="beta"))
)

grid = np.linspace(-3, 4, 281)
covariance = post.output_covariance(np.r_[grid, TARGET]).numpy()
variance = covariance.diagonal()[:-1]
total = np.log1p(variance / NOISE**2) / 2
marginal = -np.log1p(-(covariance[-1, :-1] ** 2) / (covariance[-1, -1] * (NOISE**2 + variance))) / 2
picks = grid[lb.select(post, grid, 1)[0]], grid[lb.select(post, grid, 1, targets=[TARGET])[0]]

figure, (upper, lower) = panels(2, size=(8.0, 2.4), sharex=True)
lb.plots.predictive_band(post, grid, data=(x, y), ax=upper)
upper.set_xlabel("")
upper.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4, frameon=False)
lower.plot(grid, total, color=BLUE, label="about all the weights")
lower.plot(grid, marginal, color=VERMILION, label=f"about the value at x = {TARGET}")
lower.plot(picks, [total.max(), marginal.max()], "v", color="black", label="what select picks", clip_on=False)
lower.set(xlabel="x", ylabel="information gain, nats", xlim=(-3, 4), ylim=(0, 3))
lower.legend(loc="upper center", ncols=3, frameon=False)
save(figure)

claim(picks[0] == grid[total.argmax()] and not x.min() < picks[0] < x.max(), f"the total gain peaks at {picks[0]:.2f}")
claim(picks[1] == grid[marginal.argmax()] and abs(picks[1] - TARGET) < 0.1, f"the other peaks at {picks[1]:.2f}")
