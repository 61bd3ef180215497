"""CPU time of one step of VI, SVGD and HMC beside Pyro, and the memory of VI as the rows grow.

Name tables as arguments to print only those: `times`, `memory`.
"""

import warnings
from functools import partial

import torch

import laplacebnn as lb
from benchmarks.measuring import (
    in_fresh_process,
    print_chosen_tables,
    print_header,
    print_row,
    time_in_turn,
    with_peak_memory,
)
from benchmarks.pyro_steps import leapfrog, mean_field, svgd

# The rows divide into whole batches, so that both libraries read as many in a step.
from laplacebnn.mcmc import collapsed_log_joint

ROWS, BATCH, PARTICLES, HMC_ROWS, PATH, BETA, REPEATS = 1024, 128, 20, 300, 16, 10.0, 3


def problem(rows):
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(rows, 8, generator=generator), torch.randn(rows, generator=generator)
    model = lb.Model(lb.mlp(8, (50,), 1, dtype=torch.float32, seed=0), lb.Gaussian(beta=BETA), lb.Prior(alpha=1.0))
    return model, (x, x[:, 0].sin() + x[:, 1] * x[:, 2].tanh() + noise / BETA**0.5)


def ours(rows, method):
    """A run of a given length through the public API, which returns the steps that it took."""
    model, data = problem(rows)

    def run(length):
        post = lb.fit(model, data, method(length), seed=0, progress=False)
        return post.health.leapfrogs if hasattr(post, "health") else len(post.history)

    return run


def milliseconds(sides, short, long):
    """Return each side's time for a step, from a longer run less a shorter one, so that none pays for its set-up.

    A side takes the length of a run, and returns the steps that it took.
    """
    timings = time_in_turn(sides, [short, long], repeats=REPEATS)
    return [1e3 * (more.seconds - few.seconds) / (more.result - few.result) for few, more in timings.values()]


def hmc(draws):
    """One chain, whose paths average at most `PATH` steps. With one seed, its warm-up is the same in every run."""
    collapsed_log_joint.MOST_FEATURES = (
        0  # so that a step is on the same density as Pyro's, with the output layer in it
    )
    return lb.HMC(chains=1, warmup=20, samples=draws, max_leapfrog=2 * PATH - 1)


def memory(rows):
    warnings.simplefilter("ignore", lb.ConvergenceWarning)
    method = lb.VI("mean_field", batch_size=BATCH, steps=200)
    lb.fit(*problem(BATCH), method, progress=False)  # loads what torch imports on first use
    model, data = problem(rows)
    _, peak = with_peak_memory(lambda: lb.fit(model, data, method, seed=0, progress=False))
    return sum(part.nbytes for part in data) / 2**20, peak


def print_times():
    warnings.simplefilter("ignore", lb.ConvergenceWarning)
    data, few = problem(ROWS)[1], problem(HMC_ROWS)[1]
    # Each row has our run, a maker of Pyro's, and the two lengths that all of them take.
    rows = {
        f"mean field, batch {BATCH}": (
            ours(ROWS, lambda steps: lb.VI("mean_field", samples=1, batch_size=BATCH, steps=steps)),
            partial(mean_field, *data, BETA, BATCH),
            (100, 1600),
        ),
        f"SVGD, {PARTICLES} particles, batch {BATCH}": (
            ours(ROWS, lambda steps: lb.SVGD(PARTICLES, batch_size=BATCH, steps=steps)),
            partial(svgd, *data, BETA, BATCH, PARTICLES),
            (50, 450),
        ),
        f"leapfrog, {HMC_ROWS} rows": (ours(HMC_ROWS, hmc), partial(leapfrog, *few, BETA, PATH), (10, 130)),
    }
    print_header("step", "ms", "Pyro", "ratio", "Pyro, tuned", "ratio")
    for name, (own, peer, lengths) in rows.items():
        sides = {"ours": own, "usual": peer(tuned=False), "tuned": peer(tuned=True)}
        mine, usual, tuned = milliseconds(sides, *lengths)
        print_row(name, f"{mine:.2f}", f"{usual:.2f}", f"{usual / mine:.1f}x", f"{tuned:.2f}", f"{tuned / mine:.1f}x")


def print_memory():
    print_header("rows", "data, MiB", "peak working memory, MiB")
    for rows in (10**4, 10**5, 10**6, 4 * 10**6):
        print_row(f"{rows:,}", *(f"{size:.0f}" for size in in_fresh_process(memory, rows)))


if __name__ == "__main__":
    print_chosen_tables({"times": print_times, "memory": print_memory})
