"""What each rank of `test_shard.py` runs: python -m tests.core.ranks rank size folder."""

import contextlib
import io
import os
import re
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import pandas as pd
import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import laplacebnn as lb
from laplacebnn.core import runtime
from tests.problems import AS_GIVEN, blobs, plane, randn, small_model, textbook_model, wave

ROWS, X_NEW = wave(60), randn(5, 2, seed=9)
#: Where each rank's rows end. Of three ranks the first has none, and the second has one.
CUTS = {1: (0, 1.0), 2: (0, 0.7, 1.0), 3: (0, 0, 1 / 60, 1.0)}
STRUCTURES = {"full": "full", "kron": "kron", "diag": "diag", "low rank": lb.LowRank(19)}


def own(data):
    """This rank's shard, or in one process the data itself."""
    if not distributed.is_initialized():
        return data
    rank, cuts = distributed.get_rank(), CUTS[distributed.get_world_size()]
    rows = slice(*(round(cut * len(data[1])) for cut in cuts[rank : rank + 2]))
    return lb.Shard((data[0][rows], data[1][rows]))


def own_loader(data):
    shard = own(data)
    loader = DataLoader(TensorDataset(*getattr(shard, "data", shard)), batch_size=7)
    return lb.Shard(loader) if distributed.is_initialized() else loader


def short(structure="full", optimizer=None):
    return lb.Laplace(structure=structure, optimizer=optimizer or lb.CG(max_steps=1), tune=lb.Evidence(max_rounds=4))


def relu_model():
    return lb.Model(lb.mlp(2, 6, 1, activation="relu", seed=0))


def normalised_model():
    network = lb.mlp(2, 4, 1, seed=0).insert(1, nn.BatchNorm1d(4, dtype=torch.float64))
    if not distributed.is_initialized():
        return lb.Model(network)
    wrapped = DistributedDataParallel(network)
    network[1].running_mean += distributed.get_rank()  # as training leaves it
    return lb.Model(wrapped)


def measurements():
    x, y = ROWS
    weight = (torch.arange(60) + 1) % 3
    return x, lb.Targets(y.clamp(min=-0.5), weight=weight, sigma=x[:, 0].abs() / 9, left_censored=y < -0.5)


def counts():
    return ROWS[0], (ROWS[1] + randn(60, 1, seed=4) + 1).exp().round()


def grouped(rows_in_group=6):
    """Rows whose groups are whole in each of two ranks' shards, if there are 6 in each."""
    x, y = plane(60, 2, 1)
    group = torch.arange(60) // rows_in_group
    return x, lb.Targets(y + randn(60, 1, seed=5)[group], group=group, position=torch.arange(60))


def grouped_counts():
    def log_rate(x, a, b):
        return a + b * x[:, 0]

    prior = torch.distributions.Normal(0.0, 3.0)
    model = lb.curve(
        log_rate, {"a": lb.Parameter(0.0, prior, by_group="pooled"), "b": lb.Parameter(0.0, prior)}, lb.Poisson()
    )
    x, y = grouped()
    return lb.fit(model, own((x, lb.Targets(y.values.tanh().add(1).exp().round(), group=y.group))))


def side(sign):
    """Rows on one side of the origin."""
    x = (sign * torch.linspace(0.1, 3, 60, dtype=torch.float64))[:, None] * torch.tensor([1.0, 0.0])
    return x, (2 * x[:, :1]).sin() + 0.05 * randn(60, 1, seed=2 + sign)


def given(structure="full", curvature="ggn"):
    return lb.Laplace(structure=structure, curvature=curvature, optimizer=None)


#: Fits that must equal the one-process result.
EQUAL = {
    **{f"given, {name}": lambda s=s: lb.fit(small_model(), own(ROWS), given(s)) for name, s in STRUCTURES.items()},
    **{f"fit, {name}": lambda s=s: lb.fit(small_model(), own(ROWS), short(s)) for name, s in STRUCTURES.items()},
    "ekfac": lambda: lb.fit(small_model(), own(ROWS), given("ekfac")),
    "Nystrom": lambda: lb.fit(small_model(), own(ROWS), given(lb.Nystrom(25))),
    "auto": lambda: lb.fit(small_model(), own(ROWS), given("auto")),
    "most uncertain": lambda: lb.fit(small_model().restrict(lb.MostUncertain(9)), own(ROWS), given()),
    "fit, dual": lambda: lb.fit(small_model(hidden=(20,)), own(ROWS), short()),
    "fit, L-BFGS": lambda: lb.fit(small_model(), own(ROWS), short(optimizer=lb.LBFGS(steps=3, max_steps=1))),
    "fit, Adam": lambda: lb.fit(relu_model(), own(ROWS), short(optimizer=lb.Adam(steps=10, max_steps=2))),
    "exact": lambda: lb.fit(small_model(), own(ROWS), given(curvature="exact")),
    "Student-t": lambda: lb.fit(small_model(likelihood=lb.StudentT()), own(ROWS), given()),
    "classes": lambda: lb.fit(small_model(outputs=3, likelihood=lb.Categorical()), own(blobs(60)), given("kron")),
    "a beta per output": lambda: lb.fit(small_model(2, (), 2, lb.Gaussian([1, 2])), own(plane(60, 2, 2))),
    "last layer": lambda: lb.fit(small_model().restrict("last_layer"), own_loader(ROWS)),
    "measurements": lambda: lb.fit(small_model(hidden=()), own(measurements())),
    "negative binomial": lambda: lb.fit(small_model(hidden=(), likelihood=lb.NegativeBinomial()), own(counts())),
    "groups and AR": lambda: lb.fit(
        small_model(hidden=(), likelihood=lb.Gaussian(correlation=lb.AR(1))), own(grouped())
    ),
    "groups of counts": grouped_counts,
    "columns of a table": lambda: lb.fit(small_model(), own(torch.cat(ROWS, 1).split(2, 1)), given()),
    "loader": lambda: lb.fit(small_model(), own_loader(ROWS), given()),
    "DistributedDataParallel": lambda: lb.fit(normalised_model(), own(ROWS), given()),
    "update": lambda: lb.fit(small_model(), ROWS, AS_GIVEN).update(own(wave(60, seed=2)), optimizer=None),
    "leave one out": lambda: lb.tune(lb.fit(small_model(hidden=()), ROWS), leave_one_out=own(ROWS)),
    "validation": lambda: lb.tune(lb.fit(small_model(hidden=()), ROWS), validation=own(wave(60, seed=2))),
    "ranking": lambda: lb.rank_models({"a": small_model(hidden=())}, own(ROWS)).posteriors["a"],
    "VI": lambda: lb.fit(textbook_model(hidden=()), own(ROWS), lb.VI("full_rank", steps=50, learn_beta=True)),
    "SVGD": lambda: lb.fit(small_model(hidden=()), own(ROWS), lb.SVGD(7, steps=20)),
    "HMC": lambda: lb.fit(small_model(hidden=()), own(ROWS), lb.HMC(warmup=0, samples=10)),
}
#: Fits with random numbers of each rank's own, on which the ranks must still agree.
MINIBATCH = {
    "VI, minibatches": lambda: lb.fit(
        textbook_model(hidden=()), own(ROWS), lb.VI("mean_field", steps=400, batch_size=12)
    ),
    "VI, a seed per rank": lambda: lb.fit(
        small_model(), own_loader(ROWS), lb.VI("mean_field", steps=20, batch_size=12), seed=distributed.get_rank()
    ),
    "HMC, no seed": lambda: lb.fit(small_model(), own(ROWS), lb.HMC(warmup=0, samples=8, max_leapfrog=2), seed=None),
    "update, far": lambda: lb.fit(lb.Model(lb.mlp(2, 10, 1, seed=0)), side(-1)).update(own(side(1))),
    "matrix free": lambda: lb.fit(
        small_model(), own(ROWS), lb.Laplace(structure="matrix_free", optimizer=None, calibrate=False)
    ),
    "sampled Fisher": lambda: lb.fit(
        small_model(outputs=3, likelihood=lb.Categorical()), own(blobs(60)), given("diag", lb.SampledFisher(1))
    ),
}


def answers(post):
    predictive = post.predictive(X_NEW)
    found = {"weights": post.model.weights, "mean": predictive.mean, "variance": predictive.variance}
    names = ("alpha", "beta", "gamma") if "matrix-free" in str(post) else ("alpha", "beta", "gamma", "log_evidence")
    found |= {name: getattr(post, name) for name in names if hasattr(post, name)}
    if hasattr(post, "final_elbo"):
        found["elbo"] = post.elbo(samples=20)
    return {name: value for name, value in found.items() if value is not None and torch.as_tensor(value).numel()}


def on_last(spoiled, sound):
    return spoiled if distributed.get_rank() == distributed.get_world_size() - 1 else sound


def fit_rows(data, model=None, method=AS_GIVEN):
    return lb.fit(model or small_model(), lb.Shard(data), method)


def mine():
    return wave(20, seed=distributed.get_rank())


def with_nan():
    x, y = wave(200)
    x[150, 1] = torch.nan
    return x, y


def broken_loader():
    yield mine()
    raise KeyError("lost")


def frame(columns):
    return pd.DataFrame(mine()[0].numpy(), columns=list(columns)), mine()[1]


class Flaky(nn.Linear):
    """Fails on the last rank, once it is given a minibatch."""

    def forward(self, x):
        if on_last(len(x) == 5, False):
            raise ValueError("a failure in a step")
        return super().forward(x)


class Failing(nn.Linear):
    """Fails on the last rank, from its second minibatch on."""

    minibatches = 0

    def forward(self, x):
        self.minibatches += len(x) == 5
        if on_last(self.minibatches > 1, False):
            raise ValueError("a lasting failure")
        return super().forward(x)


class Wide(lb.Likelihood):
    def __init__(self, width):
        self.width = width

    def distribution(self, output):
        return torch.distributions.Normal(output, self.width)


def flaky_model(kind=Flaky):
    torch.manual_seed(0)
    return lb.Model(kind(2, 1, dtype=torch.float64))


def strictly(work):
    with warnings.catch_warnings():
        warnings.simplefilter("error", lb.FitWarning)
        return work()


def padded_loader():
    rows = TensorDataset(*wave(61))
    return DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows))


def fit_a_line_to_a_wave():
    t = torch.linspace(0, 1, 60, dtype=torch.float64)
    return lb.fit(lb.curve(lambda t, a, b: a + b * t, {"a": 0.0, "b": 0.0}), own((t, (15 * t).sin())))


def leaky(slope):
    network = lb.mlp(2, 6, 1, seed=0)
    network[1] = nn.LeakyReLU(slope)
    return lb.Model(network)


def in_steps():
    return lb.Laplace(optimizer=lb.Adam(batch_size=5 * distributed.get_world_size(), steps=5), tune=None)


#: What must be raised on every rank.
FAULTS = {
    r"ValueError: On rank \d: x holds NaN .* row 150, column 1": lambda: fit_rows(on_last(with_nan(), mine())),
    r"ValueError: On rank \d: x has shape \(20, 3\)": lambda: fit_rows(on_last(wave(20, 3), mine())),
    r"ValueError: On rank \d: y has no rows": lambda: fit_rows(on_last((mine()[0], []), mine())),
    r"RuntimeError: On rank \d: KeyError: 'lost'": lambda: fit_rows(
        on_last(broken_loader(), mine()), method=given("diag")
    ),
    r"one-shot iterator": lambda: fit_rows(on_last(iter([mine()]), mine()), method=lb.Laplace()),
    r"Rank 0 has the columns \('a', 'b'\), but rank \d has \('b', 'a'\)": lambda: fit_rows(frame(on_last("ba", "ab"))),
    r"has rows on several processes|needs some rows": lambda: lb.fit(small_model(hidden=()), own(grouped(10))),
    r"On rank \d: AR needs distinct": lambda: lb.fit(
        small_model(hidden=(), likelihood=lb.Gaussian(correlation=lb.AR(1))),
        lb.Shard(
            (mine()[0], lb.Targets(mine()[1], group=distributed.get_rank(), position=torch.arange(20) // on_last(2, 1)))
        ),
    ),
    r"Every shard is empty": lambda: fit_rows(None),
    r"different models: .* in the weights": lambda: fit_rows(mine(), lb.Model(lb.mlp(2, 6, 1, seed=on_last(1, 0)))),
    r"different models: .* layers": lambda: fit_rows(mine(), small_model(hidden=on_last(5, 6))),
    r"different models: .* prior": lambda: fit_rows(mine(), small_model(alpha=on_last(2.0, 1.0))),
    r"different models: .* likelihood": lambda: fit_rows(mine(), small_model(likelihood=lb.Gaussian(on_last(2, 1)))),
    r"different models: .* outputs": lambda: fit_rows(mine(), leaky(on_last(0.1, 0.2))),
    r"the same call.*structure": lambda: fit_rows(mine(), method=on_last(given("diag"), given())),
    r"ValueError: On rank \d: a failure in a step": lambda: fit_rows(mine(), flaky_model(), in_steps()),
    r"Every rank passed the same rows": lambda: strictly(lambda: fit_rows(ROWS)),
    r"passed the same rows": lambda: strictly(lambda: fit_rows(DataLoader(TensorDataset(*ROWS), 8, shuffle=True))),
    r"On rank \d: a lasting failure": lambda: fit_rows(mine(), flaky_model(Failing), in_steps()),
    r"differ in the likelihood": lambda: fit_rows(mine(), small_model(likelihood=Wide(on_last(3.0, 0.1)))),
    r"the same call.*curvature": lambda: lb.fit(small_model(), mine(), AS_GIVEN).update(own(ROWS)),
    r"ranking several models": lambda: lb.rank_models({"a": small_model()}, lb.Shard(on_last(iter([mine()]), mine()))),
    r"residuals are correlated in row order": lambda: strictly(fit_a_line_to_a_wave),
    r"DistributedSampler repeats": lambda: strictly(lambda: fit_rows(padded_loader())),
    r"Pass lb.Shard\(loader\)": lambda: strictly(lambda: lb.fit(small_model(), padded_loader(), AS_GIVEN)),
}


def raised(work):
    try:
        work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def progress_text():
    runtime.PROGRESS_DELAY_SECONDS = 0
    with contextlib.redirect_stderr(io.StringIO()) as text:
        lb.fit(small_model(), own(ROWS), short())
    return text.getvalue()


#: Three processes take turns on two cores, so they run only the cases in which an empty rank has its own part to play.
ON_THREE = (
    r"given|fit, [fkd]|fit, low|Student|loader|last layer|leave|VI(, m.*)?$|ValueError|same call|weights|correlated"
)


def runs_on(size, case):
    return size == 2 or bool(re.search(ON_THREE, case))


def curves():
    """Return the rates, with their errors, of five decays that the ranks share out."""
    t = torch.linspace(0, 3, 12).double()
    values = (-torch.arange(1, 6)[:, None] * t).exp() + 0.01 * randn(5, 12, seed=1)
    model = lb.curve(lambda t, rate: (-rate * t).exp(), {"rate": 1.0})
    fits = lb.fit_each(model, own((t.expand(5, -1), values)))
    return [fits.estimate["rate"].tolist(), fits.std["rate"].tolist()]


def everything():
    torch.manual_seed(distributed.get_rank())
    # The faults come first, to show that they leave the group fit for work.
    size = distributed.get_world_size()
    results = {name: raised(work) for name, work in FAULTS.items() if runs_on(size, name)}
    results |= {name: answers(work()) for name, work in (EQUAL | MINIBATCH).items() if runs_on(size, name)}
    return results | {"bar": progress_text(), "curves": curves()}


class Mortal(nn.Tanh):
    calls = 0

    def forward(self, x):
        Mortal.calls += 1
        if on_last(Mortal.calls == 40, False):
            os._exit(1)
        return super().forward(x)


def death():
    network = lb.mlp(2, 6, 1, seed=0)
    network[1] = Mortal()
    return raised(lambda: lb.fit(lb.Model(network), own(ROWS)))


if __name__ == "__main__":
    rank = int(sys.argv[1])
    size = int(sys.argv[2])
    folder = Path(sys.argv[3])
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", lb.FitWarning)
    store = (folder / "store").as_uri()
    distributed.init_process_group("gloo", store, timedelta(seconds=120), size, rank)
    torch.save(everything(), folder / f"everything-{rank}.pt")
    if size == 3:
        # Starting processes is slow, so the same three go on to lose one of their number.
        torch.save(death(), folder / f"death-{rank}.pt")
    else:
        distributed.destroy_process_group()
