"""Small synthetic problems that many tests share."""

import torch

import laplacebnn as lb

AS_GIVEN = lb.Laplace(optimizer=None, tune=None)


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed), device="cpu")


def wave(rows=80, inputs=2, noise=0.1, seed=0):
    """A smooth function of the first input alone."""
    x = randn(rows, inputs, seed=seed)
    return x, (1.5 * x[:, :1]).sin() + noise * randn(rows, 1, seed=seed + 1000)


def plane(rows=40, inputs=3, outputs=1, seed=0):
    x = randn(rows, inputs, seed=seed)
    return x, x @ randn(inputs, outputs, seed=1) + 0.5 + 0.3 * randn(rows, outputs, seed=seed + 2)


def blobs(rows=90, classes=3, seed=0):
    labels = torch.arange(rows) % classes
    angle = 6.283 * labels.double() / classes
    return torch.stack([angle.cos(), angle.sin()], 1) * 1.3 + 0.8 * randn(rows, 2, seed=seed), labels


def small_model(inputs=2, hidden=(6,), outputs=1, likelihood=None, **prior):
    return lb.Model(lb.mlp(inputs, hidden, outputs, seed=0), likelihood, lb.Prior(**prior))


def textbook_model(inputs=2, hidden=(6,), outputs=1, likelihood=None, **prior):
    """With alpha and beta stated, so that a fit neither standardises nor chooses a sampler's noise."""
    return small_model(inputs, hidden, outputs, likelihood or lb.Gaussian(10.0), **({"alpha": 1.0} | prior))


def close(found, expected, tolerance=1e-8):
    """Equal in shape, and in value relative to the largest expected entry."""
    found, expected = (torch.as_tensor(value, dtype=torch.float64).detach().cpu() for value in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * max(float(expected.abs().max()), 1e-6))
