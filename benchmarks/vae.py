"""The flow VAE: a known likelihood, binarised digits, a step beside Pyro's, and memory as the rows grow.

Name tables as arguments to print only those: `oracle`, `digits`, `steps`, `memory`.
"""

import math
import warnings
from functools import partial

import numpy as np
import torch
from torch import nn

import laplacebnn as lb
from benchmarks.datasets import data_folder
from benchmarks.measuring import (
    in_fresh_process,
    print_chosen_tables,
    print_header,
    print_row,
    time_in_turn,
    with_peak_memory,
)

LATENT, BATCH, WIDTH, NOISE = 20, 128, 256, 0.3


class Product(nn.Module):
    def forward(self, z):
        return z[:, :1] * z[:, 1:]


def timed_fits(make, posteriors, x, seed):
    """Yield each posterior's name, its VAE after a default fit, and the seconds of that fit."""

    def fit(posterior, options):
        with warnings.catch_warnings():
            if options:  # the warm-up is too short to converge
                warnings.simplefilter("ignore", lb.ConvergenceWarning)
            return make(posterior=posterior, **options).fit(x, seed=seed, progress=False)

    sides = {posterior: partial(fit, posterior) for posterior in posteriors}
    for posterior, [timing] in time_in_turn(sides, [{}], repeats=1, warm_up={"steps": 5}).items():
        yield posterior, timing.result, f"{timing.seconds:.0f}"


def print_oracle(posteriors=("diagonal", "radial", "planar"), seed=0):
    generator = torch.Generator().manual_seed(seed)
    z1, z2, noise = torch.randn(3, 6000, 1, generator=generator)
    x, x_test = (z1 * z2 + NOISE * noise).split(5000)
    grid = torch.linspace(-8, 8, 1601)
    given = torch.distributions.Normal(0, (grid.square() + NOISE**2).sqrt()).log_prob(x_test)
    exact = (given - grid.square() / 2).logsumexp(1) + math.log(0.01 / math.sqrt(math.tau))
    print_header("posterior", "ln p(x) - ELBO", "ln p(x) - log_prob", "steps", "seconds")
    make = partial(lb.variational.VAE, 2, decoder=Product(), likelihood=lb.Gaussian(NOISE**-2))
    for posterior, vae, seconds in timed_fits(make, posteriors, x, seed):
        gaps = (f"{(exact - value).mean():.3f}" for value in (vae.elbo(x_test, samples=200), vae.log_prob(x_test)))
        print_row(posterior, *gaps, len(vae.history), seconds)


def digits():
    images = np.load(data_folder() / "images" / "mnist_5k.npz")
    return [torch.tensor(images[name] > 127).flatten(1).float() for name in ("x_train", "x_test")]


def print_digits(posteriors=("diagonal", "planar"), seed=0):
    x, x_test = digits()
    print_header("posterior", "test NLL", "test -ELBO", "steps", "seconds")
    for posterior, vae, seconds in timed_fits(partial(lb.variational.VAE, LATENT), posteriors, x, seed):
        scores = (f"{-value.mean():.1f}" for value in (vae.log_prob(x_test), vae.elbo(x_test)))
        print_row(posterior, *scores, len(vae.history), seconds)


def pyro_run(x, layers, jit):
    """The same networks and flow, with validation off and one fused Adam."""
    import pyro
    import pyro.distributions as dist
    from pyro.distributions.transforms.planar import ConditionedPlanar

    from benchmarks.pyro_steps import Session, fused_step, minibatch_run

    outputs = 2 * LATENT + layers * (2 * LATENT + 1)
    encoder = lb.mlp(784, (WIDTH, WIDTH), outputs, activation="silu", dtype=x.dtype, seed=0)
    decoder = lb.mlp(LATENT, (WIDTH, WIDTH), 784, activation="silu", dtype=x.dtype, seed=1)

    def model(x):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(LATENT), 1).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x):
        pyro.module("encoder", encoder)
        mean, rho, *raw = encoder(x).split([LATENT, LATENT] + [1, LATENT, LATENT] * layers, -1)
        flow = [ConditionedPlanar(raw[start : start + 3]) for start in range(0, len(raw), 3)]
        base = dist.Normal(mean, nn.functional.softplus(rho)).to_event(1)
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.TransformedDistribution(base, flow) if flow else base)

    session = Session(validate=False)
    elbo = pyro.infer.JitTrace_ELBO(ignore_jit_warnings=True) if jit else pyro.infer.Trace_ELBO()
    with session.active():
        step = fused_step(elbo, model, guide, 1e-3, x[:BATCH])
    return minibatch_run(session, lambda rows: step(x[rows]), len(x), BATCH)


def print_steps():
    from benchmarks.steps import milliseconds

    warnings.simplefilter("ignore", lb.ConvergenceWarning)
    x = digits()[0]
    print_header("posterior", "ms", "Pyro", "Pyro with JIT", "ratio to the faster")
    for posterior, layers in (("diagonal", 0), ("planar", 8)):

        def run(steps, posterior=posterior):
            return len(lb.variational.VAE(LATENT, posterior=posterior, steps=steps).fit(x, progress=False).history)

        sides = {"ours": run, "Pyro": pyro_run(x, layers, jit=False), "JIT": pyro_run(x, layers, jit=True)}
        own, *peers = milliseconds(sides, 20, 140)
        print_row(posterior, *(f"{time:.1f}" for time in (own, *peers)), f"{min(peers) / own:.2f}x")


def memory(rows):
    warnings.simplefilter("ignore", lb.ConvergenceWarning)
    x = torch.randint(2, (rows, 784), dtype=torch.uint8)
    lb.variational.VAE(2, hidden=2, steps=2).fit(x[:BATCH], progress=False)  # loads what torch imports on first use
    _, peak = with_peak_memory(lambda: lb.variational.VAE(LATENT, steps=50).fit(x, progress=False))
    return x.nbytes / 2**20, peak


def print_memory():
    print_header("rows", "data, MiB", "peak working memory, MiB")
    for rows in (4000, 40_000, 400_000):
        print_row(f"{rows:,}", *(f"{size:.0f}" for size in in_fresh_process(memory, rows)))


if __name__ == "__main__":
    print_chosen_tables({"oracle": print_oracle, "digits": print_digits, "steps": print_steps, "memory": print_memory})
