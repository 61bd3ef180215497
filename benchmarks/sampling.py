"""HMC's smallest bulk effective sample size for each second, with the warm-up, and what `check` adds to a fit."""

import json
import time
import warnings
from functools import partial

import numpy as np
import torch

import laplacebnn as lb
from benchmarks import measuring
from benchmarks.datasets import data_folder
from benchmarks.methods import regression
from laplacebnn.mcmc.diagnostics import effective_size
from tests.densities import posteriordb

POSTERIORS = ("eight_schools_noncentered", "kidiq_momiq", "arK")


def peer_model(name, library, distributions, array):
    """Return the posterior as a model of Pyro or NumPyro, which spell it alike."""
    data = json.loads((data_folder() / "posteriordb" / f"{name}.data.json").read_text())
    normal, half_cauchy, sample = distributions.Normal, distributions.HalfCauchy, library.sample
    if name == "arK":
        lags = array(np.stack([data["y"][5 - lag : -lag] for lag in range(1, 6)], 1))
    data = {key: array(np.array(value, dtype=float)) for key, value in data.items()}

    def vector(site, size, scale):
        return sample(site, normal(array(np.zeros(size)), scale).to_event(1))

    def schools():
        theta = vector("mu", 1, 5.0) + sample("tau", half_cauchy(array(5.0))) * vector("eta", 8, 1.0)
        sample("y", normal(theta, data["sigma"]).to_event(1), obs=data["y"])

    def kidiq():
        beta = vector("beta", 2, 1e4)  # as good as flat
        fit = normal(beta[0] + beta[1] * data["mom_iq"], sample("sigma", half_cauchy(array(2.5))))
        sample("y", fit.to_event(1), obs=data["kid_score"])

    def autoregression():
        beta = vector("beta", 6, 10.0)
        fit = normal(beta[0] + lags @ beta[1:], sample("sigma", half_cauchy(array(2.5))))
        sample("y", fit.to_event(1), obs=data["y"][5:])

    return dict(zip(POSTERIORS, (schools, kidiq, autoregression)))[name]


def by_pyro(case):
    import pyro

    name, length = case
    model = peer_model(name, pyro, pyro.distributions, partial(torch.tensor, dtype=torch.float64))
    pyro.set_rng_seed(0)
    kernel = pyro.infer.NUTS(model, jit_compile=True, ignore_jit_warnings=True, full_mass=True)
    run = pyro.infer.MCMC(kernel, length, length // 2, disable_progbar=True)
    run.run()
    return torch.cat([draws.reshape(1, length, -1) for draws in run.get_samples().values()], 2)


def by_numpyro(case):
    import jax
    import numpyro
    from numpyro import distributions, infer

    name, length = case
    numpyro.enable_x64()
    jax.clear_caches()  # its compilation is part of the time, and its imports are not
    kernel = infer.NUTS(peer_model(name, numpyro, distributions, jax.numpy.asarray), dense_mass=True)
    run = infer.MCMC(
        kernel, num_warmup=length, num_samples=length, num_chains=4, chain_method="vectorized", progress_bar=False
    )
    run.run(jax.random.key(0))
    return torch.cat(
        [torch.tensor(np.asarray(draws)).reshape(4, length, -1) for draws in run.get_samples(True).values()], 2
    )


def by_ours(case):
    name, length = case
    method = lb.HMC() if length > 100 else lb.HMC(warmup=length, samples=length)
    return lb.fit(posteriordb(data_folder(), name)[0], method=method, progress=False).draws


def densities():
    """Ours on its defaults. The peers have a dense mass matrix and are compiled, and NumPyro has four chains."""
    sides = {"ours": by_ours, "Pyro": by_pyro, "NumPyro": by_numpyro}
    timings = measuring.time_in_turn(
        sides, [(name, 1000) for name in POSTERIORS], repeats=1, warm_up=(POSTERIORS[0], 20)
    )
    measuring.print_header("posterior", "our seconds", *sides, "times Pyro's", "times NumPyro's")
    for name, *row in zip(POSTERIORS, *timings.values()):
        rates = [float(effective_size(timing.result).min()) / timing.seconds for timing in row]
        ratios = (f"{rates[0] / rate:.1f}" for rate in rates[1:])
        measuring.print_row(name, f"{row[0].seconds:.1f}", *(f"{rate:,.0f}" for rate in rates), *ratios)


def networks():
    """50 tanh units at the evidence's alpha and beta. The outputs are those of 32 training rows."""
    measuring.print_header("set", "seconds", "converged", "smallest ESS", "for each second")
    for name in ("boston", "energy", "yacht"):
        model, (x, y), _ = regression(name)
        model = lb.fit(model, (x, y), progress=False).model
        started = time.process_time()
        posterior = lb.fit(model, (x, y), lb.HMC(), progress=False)
        seconds = time.process_time() - started
        rows = torch.as_tensor(x[:: len(x) // 32][:32])
        outputs = torch.stack([model.function(weights, rows)[:, 0] for weights in posterior.draws.flatten(0, 1)])
        least = float(effective_size(outputs.unflatten(0, posterior.draws.shape[:2])).min())
        measuring.print_row(name, f"{seconds:.0f}", posterior.converged, f"{least:.0f}", f"{least / seconds:.3f}")


def checks():
    """A fit of a density ends in `check`, so this is that check's time over the rest of the fit's."""
    measuring.print_header("posterior", "mean field", "full rank")
    for name in POSTERIORS:
        density = posteriordb(data_folder(), name)[0]
        cells = []
        for family in ("mean_field", "full_rank"):

            def fit_and_check(case, family=family, density=density):
                posterior = lb.fit(density, method=lb.VI(family, steps=case), progress=False)
                yield
                posterior.provenance.report = None
                yield lb.check(posterior)

            [timing] = measuring.time_in_turn({"ours": fit_and_check}, [None], repeats=1, warm_up=20)["ours"]
            both, check = timing.stages
            cells.append(f"+{check / (both - check):.0%}")
        measuring.print_row(name, *cells)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measuring.print_chosen_tables({"densities": densities, "networks": networks, "checks": checks})
