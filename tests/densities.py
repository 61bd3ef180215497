"""Densities with known answers, which the tests of VI, SVGD and HMC share."""

import json
import math

import torch
from torch.distributions import HalfCauchy, MultivariateNormal, Normal, constraints

import laplacebnn as lb
from tests.problems import randn


def _bump(distance, width):
    return -0.5 * (distance / width) ** 2


def _wave(z):
    return z[:, 1] - (math.pi * z[:, 0] / 2).sin()


def u1(z):
    return _bump(z.norm(dim=1) - 2, 0.4) + torch.logaddexp(_bump(z[:, 0] - 2, 0.6), _bump(z[:, 0] + 2, 0.6))


def u2(z):
    return _bump(_wave(z), 0.4) + _bump(z[:, 0], 2)


def u3(z):
    gap = 3 * _bump(z[:, 0] - 1, 0.6).exp()
    return torch.logaddexp(_bump(_wave(z), 0.35), _bump(_wave(z) + gap, 0.35)) + _bump(z[:, 0], 2)


def u4(z):
    gap = 3 * ((z[:, 0] - 1) / 0.3).sigmoid()
    return torch.logaddexp(_bump(_wave(z), 0.4), _bump(_wave(z) + gap, 0.35)) + _bump(z[:, 0], 2)


#: Rezende and Mohamed's energies, made normalisable, with ln Z by quadrature.
ENERGIES = {"U1": (u1, 1.87750), "U2": (u2, 1.61473), "U3": (u3, 2.17435), "U4": (u4, 2.24334)}


def two_modes(z):
    return torch.logaddexp(_bump(z[:, 0] + 2, 1) + math.log(1 / 3), _bump(z[:, 0] - 2, 1) + math.log(2 / 3))


def correlated(dim, correlation):
    covariance = torch.full((dim, dim), correlation, dtype=torch.float64).fill_diagonal_(1)
    return MultivariateNormal(torch.zeros(dim, dtype=torch.float64), covariance)


SITES = torch.linspace(-2, 4, 20, dtype=torch.float64)


def site_terms(z):
    """z ~ Bernoulli(0.3) and x ~ N(2 z, 1) at each site. ln Z is -42.4255."""
    return z * math.log(0.3) + (1 - z) * math.log(0.7) + Normal(2 * z, 1).log_prob(SITES)


def conjugate(rows=200):
    """A linear model on five features correlated 0.8, and its rows."""
    x = randn(rows, 5) @ correlated(5, 0.8).scale_tril.T
    y = x @ randn(5, 1, seed=1) + 0.5 * randn(rows, 1, seed=2)
    return lb.Model(lb.mlp(5, (), 1, seed=0), lb.Gaussian(4.0), lb.Prior(1.0)), (x, y)


def posteriordb(folder, name):
    """A density, the map from its samples to the reference's quantities, and their means and sds."""
    data, reference = (
        json.loads((folder / "posteriordb" / f"{name}.{part}.json").read_text()) for part in ("data", "reference")
    )
    data = {key: torch.tensor(value, dtype=torch.float64) for key, value in data.items()}

    def schools(z):
        eta, mu, tau = z[:, :8], z[:, 8:9], z[:, 9:]
        fit = Normal(mu + tau * eta, data["sigma"]).log_prob(data["y"]) + _bump(eta, 1)
        return fit.sum(1) + (_bump(mu, 5) + HalfCauchy(5.0).log_prob(tau))[:, 0]

    def kidiq(z):
        fit = Normal(z[:, :1] + z[:, 1:2] * data["mom_iq"], z[:, 2:]).log_prob(data["kid_score"])
        return fit.sum(1) + HalfCauchy(2.5).log_prob(z[:, 2])

    def autoregression(z):
        lags = data["y"].unfold(0, 5, 1)[:-1].flip(1)
        fit = Normal(z[:, :1] + z[:, 1:6] @ lags.T, z[:, 6:]).log_prob(data["y"][5:])
        return fit.sum(1) + _bump(z[:, :6], 10).sum(1) + HalfCauchy(2.5).log_prob(z[:, 6])

    def reported(z):
        return torch.cat([z[:, 8:9] + z[:, 9:] * z[:, :8], z[:, 8:]], 1) if log_prob is schools else z

    log_prob, dim = {"e": (schools, 10), "k": (kidiq, 3), "a": (autoregression, 7)}[name[0]]
    density = lb.Density(log_prob, dim, support=[constraints.real] * (dim - 1) + [constraints.positive])
    return density, reported, torch.tensor(reference["mean"]), torch.tensor(reference["sd"])


def poisson_modes(z):
    rates = torch.tensor([[2.0, 12.0], [12.0, 2.0]], dtype=torch.float64)
    return torch.distributions.Poisson(rates).log_prob(z[:, None]).sum(2).logsumexp(1) - math.log(2)


def funnel(z):
    """Neal's funnel. The first coordinate has a standard deviation of 3, and the others one of exp(9 / 4)."""
    return _bump(z[:, 0], 3) + (_bump(z[:, 1:], (z[:, :1] / 2).exp()) - z[:, :1] / 2).sum(1)


def banana(z):
    """The standard deviations are 1 and sqrt(2 + 0.1^2), and the second mean is 1."""
    return _bump(z[:, 0], 1) + _bump(z[:, 1] - z[:, 0].square(), 0.1)


def hard_cases(folder):
    """Return, by name, what `posteriordb` does."""
    names = ("eight_schools_noncentered", "kidiq_momiq", "arK")
    cases = {name: posteriordb(folder, name) for name in names}
    for dim in (2, 10):
        std = torch.tensor([3.0] + [math.exp(9 / 4)] * (dim - 1))
        cases[f"funnel {dim}"] = (lb.Density(funnel, dim), torch.clone, 0 * std, std)
    cases["banana"] = (lb.Density(banana, 2), torch.clone, torch.tensor([0.0, 1.0]), torch.tensor([1.0, 2.01**0.5]))
    cases["gaussian"] = (lb.Density(correlated(2, 0.999).log_prob, 2), torch.clone, torch.zeros(2), torch.ones(2))
    return cases
