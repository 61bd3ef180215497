"""HMC's smallest bulk effective sample size for each second, with the warm-up, and what `check` adds to a fit.

`python -m benchmarks.sampling densities arK` runs a part, and so does `python -m benchmarks.sampling networks boston`.
The tables are `densities`, `networks` and `checks`.
"""

import json
import os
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
NETWORK_SETS = ("boston", "energy", "yacht")
#: The draws of each of a peer's chains, after a warm-up of half as many.
PEER_DRAWS = 1000
#: Enough for an effective sample size of the order of ours, so that its compilation is spread over similar work.
NUMPYRO_CHAINS = 16
#: XLA then compiles each of NUTS's loops to one kernel, which makes NumPyro three to five times faster here.
XLA_FLAGS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000"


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
    """Yield the draws [chains, n, P] of a run that compiles the model, and then of one that reuses it."""
    import pyro
    from pyro.infer.mcmc.util import initialize_model

    name, length = case
    model = peer_model(name, pyro, pyro.distributions, partial(torch.tensor, dtype=torch.float64))
    pyro.set_rng_seed(0)
    start, potential, transforms, _ = initialize_model(model, jit_compile=True, skip_jit_warnings=True)
    for _ in range(2):
        pyro.set_rng_seed(0)
        kernel = pyro.infer.NUTS(potential_fn=potential, full_mass=True)
        run = pyro.infer.MCMC(
            kernel, length, length // 2, initial_params=start, transforms=transforms, disable_progbar=True
        )
        run.run()
        yield torch.cat([draws.reshape(1, length, -1) for draws in run.get_samples().values()], 2)


def by_numpyro(case):
    """Yield what `by_pyro` does. A whole chain is jitted, and the chains run in turn: on one core, vmap is slower."""
    import jax
    import numpyro
    from numpyro import distributions, infer

    name, length = case
    numpyro.enable_x64()
    jax.clear_caches()
    model = peer_model(name, numpyro, distributions, jax.numpy.asarray)

    @jax.jit
    def chain(key):
        kernel = infer.NUTS(model, dense_mass=True)
        run = infer.MCMC(kernel, num_warmup=length // 2, num_samples=length, progress_bar=False)
        run.run(key)
        return jax.numpy.concatenate([draws.reshape(length, -1) for draws in run.get_samples().values()], 1)

    for _ in range(2):
        yield torch.from_numpy(np.stack([chain(jax.random.key(seed)) for seed in range(NUMPYRO_CHAINS)]))


def by_ours(case):
    """Yield the draws twice, like the peers, though there is nothing to compile."""
    name, length = case
    method = lb.HMC() if length == PEER_DRAWS else lb.HMC(warmup=length, samples=length)
    density = posteriordb(data_folder(), name)[0]
    for _ in range(2):
        yield lb.fit(density, method=method, seed=0, progress=False).draws


def densities(names):
    """Ours on its defaults, beside the peers' NUTS with a dense mass matrix."""
    sides = {"laplacebnn": by_ours, "NumPyro": by_numpyro, "Pyro": by_pyro}
    cases = [(name, PEER_DRAWS) for name in names]
    timings = measuring.time_in_turn(sides, cases, repeats=1, warm_up=(names[0], 20))
    measuring.print_header("posterior", "sampler", "ESS", "first run, s", "compiled, s", "ESS a second", "compiled")
    for index, name in enumerate(names):
        for side in sides:
            draws, stages = timings[side][index]
            least = float(effective_size(draws).min())
            seconds = (f"{stage:.2f}" for stage in stages)
            rates = (f"{least / stage:,.0f}" for stage in stages)
            measuring.print_row(name, side, f"{least:,.0f}", *seconds, *rates)


def networks(names):
    """50 tanh units at the evidence's alpha and beta. The outputs are those of 32 training rows."""
    measuring.print_header("set", "seconds", "converged", "smallest ESS", "for each second")
    for name in names:
        model, (x, y), _ = regression(name)
        model = lb.fit(model, (x, y), progress=False).model
        started = time.process_time()
        posterior = lb.fit(model, (x, y), lb.HMC(), progress=False)
        seconds = time.process_time() - started
        rows = torch.as_tensor(x[:: len(x) // 32][:32])
        outputs = torch.stack([model.function(weights, rows)[:, 0] for weights in posterior.draws.flatten(0, 1)])
        least = float(effective_size(outputs.unflatten(0, posterior.draws.shape[:2])).min())
        measuring.print_row(name, f"{seconds:.0f}", posterior.converged, f"{least:.0f}", f"{least / seconds:.3f}")


def checks(names):
    """A fit of a density ends in `check`, so this is that check's time over the rest of the fit's."""
    measuring.print_header("posterior", "mean field", "full rank")
    for name in names:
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


def main():
    tables, posteriors, sets = measuring.chosen(("densities", "networks", "checks"), POSTERIORS, NETWORK_SETS)
    runs = {
        "densities": partial(densities, posteriors),
        "networks": partial(networks, sets),
        "checks": partial(checks, posteriors),
    }
    # XLA ignores OMP_NUM_THREADS, and starts a thread for each core that the process may use.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    os.environ["XLA_FLAGS"] = XLA_FLAGS
    warnings.simplefilter("ignore")
    for table in tables:
        runs[table]()
        print()


if __name__ == "__main__":
    main()
