"""A trained regression network's default error bars, with no validation rows, beside the best constant variance."""

import math
import warnings

import numpy as np
import torch
from torch.nn.functional import mse_loss

import laplacebnn as lb
from benchmarks.datasets import standardised, uci
from benchmarks.measuring import print_header, print_row

TABLES = ("concrete", "energy", "yacht", "boston")
#: Splits 0 to 3 were among the data that set the step's constants.
SPLITS = range(4, 9)
ROUTES = {"last layer": ("kron", "last_layer"), '"full"': ("full", "*"), '"kron"': ("kron", "*")}


def train(x, y, seed):
    """Return a 64-64 ReLU network after 150 epochs of AdamW."""
    torch.manual_seed(seed)
    net = lb.mlp(x.shape[1], (64, 64), 1, activation="relu").float()
    for layer in net[::2]:
        layer.reset_parameters()
    optimizer = torch.optim.AdamW(net.parameters(), 2e-3)
    for _ in range(150):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            mse_loss(net(x[rows]), y[rows]).backward()
            optimizer.step()
    return net.eval()


def scores(name, split):
    """The best constant variance's log-likelihood, and each route's coverage and log-likelihood, textbook first."""
    x, y, x_test, y_test = (torch.tensor(part).float() for part in standardised(*uci(name, split))[:4])
    y, y_test = y[:, None], y_test[:, None]
    net = train(x, y, split)
    constant = -math.log(2 * math.pi * math.e * mse_loss(net(x_test), y_test).item()) / 2
    found = []
    for structure, subset in ROUTES.values():
        for calibrate in (False, True):
            method = lb.Laplace(structure=structure, optimizer=None, calibrate=calibrate)
            with warnings.catch_warnings(action="ignore", category=lb.FitWarning):
                posterior = lb.fit(lb.Model(net).restrict(subset), (x, y), method, progress=False)
            predictive = posterior.predictive(x_test, progress=False)
            lower, upper = predictive.interval(0.95)
            found.append([((lower < y_test) & (y_test < upper)).double().mean(), predictive.log_prob(y_test).mean()])
    return constant, np.array(found)


def main():
    print_header("table", "constant", *(f"{route}{how}" for route in ROUTES for how in (": textbook", ": default")))
    for name in TABLES:
        constants, found = zip(*(scores(name, split) for split in SPLITS))
        cells = (f"{coverage:.2f}, {log_likelihood:.2f}" for coverage, log_likelihood in np.mean(found, 0))
        print_row(name, f"{np.mean(constants):.2f}", *cells)


if __name__ == "__main__":
    main()
