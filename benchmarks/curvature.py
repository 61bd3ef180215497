"""Curvature, tuning and prediction for trained networks, against laplace-torch at its best settings.

`python -m benchmarks.curvature GH growth` runs a part: some workloads, and the table `peer` or `growth`.
"""

import argparse
import copy
import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import laplacebnn as lb
from benchmarks.batches import Batches
from benchmarks.flops import flop_limit
from benchmarks.measuring import DEVICE, in_fresh_process, print_header, print_row, time_in_turn, with_peak_memory
from benchmarks.networks import lenet, resnet18


class Workload(NamedTuple):
    network: object
    shape: tuple
    rows: int
    test_rows: int
    structure: str
    #: The peer's fastest batch for fitting, and for prediction, which is quadratic in it.
    peer_batches: tuple
    last_layer: bool = False
    #: Fewer where the peer takes many seconds.
    repeats: int = 3
    #: How the peer gets its variances: by Jacobians from "asdl" or "torch.func", or by its "formula" without them.
    peer_variance: str = "asdl"


class Case(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    x_test: torch.Tensor
    peer_steps: int


def _wide():
    return lb.mlp(784, (256, 128), 10, activation="relu", dtype=torch.float32)


def _head():
    return nn.Sequential(nn.ReLU(), nn.Linear(512, 100))


WORKLOADS = {
    "A": Workload(lambda: lb.mlp(8, (50,), 1), (8,), 8000, 1000, "full", (1000, 1000)),
    "B": Workload(lambda: lb.mlp(16, (50, 50), 1), (16,), 2000, 1000, "full", (1000, 1000), repeats=2),
    "C": Workload(_wide, (784,), 5000, 200, "kron", (5000, 1), repeats=2, peer_variance="torch.func"),
    "D": Workload(_wide, (784,), 5000, 200, "diag", (2500, 2), peer_variance="torch.func"),
    "E": Workload(lenet, (1, 28, 28), 1000, 100, "kron", (250, 3), peer_variance="torch.func"),
    "F": Workload(lenet, (1, 28, 28), 1000, 100, "diag", (250, 3), peer_variance="torch.func"),
    "G": Workload(_head, (512,), 2000, 200, "kron", (2000, 1), last_layer=True, repeats=2),
    "H": Workload(_head, (512,), 2000, 200, "diag", (1000, 200), last_layer=True, peer_variance="formula"),
    "I": Workload(resnet18, (3, 32, 32), 500, 50, "kron", (50, 50), last_layer=True, repeats=2),
    "J": Workload(resnet18, (3, 32, 32), 500, 50, "kron", (50, 1), repeats=2),
}
#: H, as the peer runs when it is simply called: it takes its formula for regression, but not for classes.
WORKLOADS["K"] = WORKLOADS["H"]._replace(peer_batches=(1000, 1), peer_variance="asdl")
#: On one thread the peer takes most of a minute to predict each row of J.
DEFAULT = "ABCDEFGHIK" if DEVICE.type == "cpu" else "ABCDEFGHIJK"
#: The peer's default.
PEER_STEPS = 100


def problem(name, test_factor=1):
    """Return the workload, its network and its case. Call it in a fresh process: it sets the default dtype."""
    warnings.simplefilter("ignore")
    work = WORKLOADS[name]
    torch.manual_seed(0)
    net = work.network()
    dtype = next(net.parameters()).dtype
    torch.set_default_dtype(dtype)
    x = torch.randn(work.rows, *work.shape)
    x_test = torch.randn(test_factor * work.test_rows, *work.shape)
    with torch.no_grad():
        output = net(x)
    real = output.shape[1] == 1
    y = output + 0.3 * torch.randn_like(output) if real else torch.distributions.Categorical(logits=output).sample()
    # Each step of the peer's search factorises the full matrix again, so on a large one a few are extrapolated.
    large = work.structure == "full" and sum(weights.numel() for weights in net.parameters()) > 1000
    return work, net.to(DEVICE), Case(x.to(DEVICE), y.to(DEVICE), x_test.to(DEVICE), 2 if large else PEER_STEPS)


def small(case):
    """Return enough of the case to run all its code."""
    return Case(case.x[:50], case.y[:50], case.x_test[:2], peer_steps=1)


def our_fit(work, net, x, y):
    model = lb.Model(net, lb.Gaussian(1.0) if y.is_floating_point() else lb.Categorical())
    model = model.restrict("last_layer") if work.last_layer else model
    method = lb.Laplace(structure=work.structure, optimizer=None, tune=None, calibrate=False)  # as the peer does
    return lb.fit(model, (x, y), method, progress=False)


def our_prediction(posterior, x):
    predictive = posterior.predictive(x, progress=False)
    return predictive.probs if posterior.beta is None else predictive.variance


def ours(work, net, case):
    """Yield after the curvature, the tuning and the prediction. Each run starts afresh, with nothing cached."""
    posterior = our_fit(work, net, case.x, case.y)
    yield
    tuned = lb.tune(posterior, lb.Evidence(fixed="beta"))
    yield
    yield our_prediction(tuned, case.x_test)


def peer_fit(work, net, x, y):
    from laplace import Laplace
    from laplace.curvature import AsdlGGN

    from benchmarks.laplace_backend import AsdlWithFuncJacobians

    kind = "regression" if y.is_floating_point() else "classification"
    backend = AsdlWithFuncJacobians if work.peer_variance == "torch.func" else AsdlGGN
    posterior = Laplace(net, kind, "last_layer" if work.last_layer else "all", work.structure, backend=backend)
    posterior.fit(Batches(x, y, work.peer_batches[0]))
    return posterior


@torch.no_grad()
def peer_prediction(work, posterior, x):
    if work.peer_variance != "formula":
        return posterior(x)
    logits, variance = posterior.functional_variance_fast(x)
    return (logits / (1 + torch.pi / 8 * variance).sqrt()).softmax(1)


def peer(work, net, case):
    """Yield after the curvature, the tuning and the prediction."""
    posterior = peer_fit(work, net, case.x, case.y)
    yield
    posterior.optimize_prior_precision(pred_type="glm", n_steps=case.peer_steps, prior_structure="scalar")
    yield
    yield [peer_prediction(work, posterior, rows) for rows in case.x_test.split(work.peer_batches[1])]


def difference(work, net, case):
    """Return how far the peer's evidence and output variances are from ours, relatively."""
    x = case.x[:200]
    y = case.y[:200]
    x_test = case.x_test[:2]
    mine = our_fit(work, net, x, y)
    theirs = peer_fit(work, copy.deepcopy(net), x, y)
    evidence = abs(float(theirs.log_marginal_likelihood()) / mine.log_evidence - 1)
    variance = theirs._glm_predictive_distribution(x_test)[1].diagonal(dim1=1, dim2=2)
    return max(evidence, float((variance / mine.predictive(x_test).output_variance - 1).abs().max()))


def measure_pair(name):
    """Return the seconds of our three stages and of the peer's, our flop limit, and the answers' difference."""
    work, net, case = problem(name)
    # The peer leaves gradients and attributes on its network, so it has its own.
    sides = {"ours": partial(ours, work, net), "peer": partial(peer, work, copy.deepcopy(net))}
    [mine], [theirs] = time_in_turn(sides, [case], repeats=work.repeats, warm_up=small(case)).values()
    curvature, tuning, prediction = theirs.stages
    tuning *= PEER_STEPS / case.peer_steps
    limit = flop_limit(list, ours(work, net, case)) if DEVICE.type == "cpu" else None
    # The two libraries' Kronecker factors are different approximations.
    gap = None if work.structure == "kron" else difference(work, net, case)
    return mine.stages, (curvature, tuning, prediction), limit, gap


def measure_memory(name, side):
    work, net, case = problem(name)
    list(side(work, net, small(case)))
    if side is peer:
        # It holds one step and one batch at a time, so a few of them reach its peak.
        case = case._replace(x_test=case.x_test[: 4 * work.peer_batches[1]], peer_steps=1)
    return with_peak_memory(list, side(work, net, case))[1]


def measure_prediction(name, factor):
    """Return the seconds of our prediction, its peak memory, and the size of its result, both in MiB."""
    work, net, case = problem(name, factor)
    predict = partial(our_prediction, our_fit(work, net, case.x, case.y))
    few = small(case).x_test
    predict(few)
    result, peak = with_peak_memory(predict, case.x_test)
    [timing] = time_in_turn({"ours": predict}, [case.x_test], repeats=1, warm_up=few)["ours"]
    return timing.seconds, peak, result.nbytes / 2**20


def print_peer(names):
    parts = ("curvature, ms", "tuning, ms", "prediction, ms")
    print_header("", *parts, "curvature ratio", "total ratio", "peak MiB", "times the flop limit", "difference")
    for name in names:
        mine, theirs, limit, gap = in_fresh_process(measure_pair, name)
        memory, their_memory = (in_fresh_process(measure_memory, name, side) for side in (ours, peer))
        print_row(
            name,
            *(f"{1e3 * one:,.0f} / {1e3 * other:,.0f}" for one, other in zip(mine, theirs)),
            f"{theirs[0] / mine[0]:.1f}x",
            f"{sum(theirs) / sum(mine):,.1f}x",
            f"{memory:.0f} / {their_memory:.0f}",
            f"{sum(mine) / limit:.1f}" if limit else "",
            "" if gap is None else f"{gap:.0e}",
        )


def print_growth(names):
    print_header("", "test rows", "prediction, ms", "peak MiB", "result, MiB", "working MiB, less the result")
    for name in (name for name in "ACEG" if name in names):
        for factor in (10, 100):
            seconds, peak, result = in_fresh_process(measure_prediction, name, factor)
            sizes = (f"{size:.1f}" for size in (peak, result, peak - result))
            print_row(name, f"{factor * WORKLOADS[name].test_rows:,}", f"{1e3 * seconds:,.0f}", *sizes)


def main():
    tables = {"peer": print_peer, "growth": print_growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="?", default=DEFAULT)
    parser.add_argument("table", nargs="?", choices=tables)
    options = parser.parse_args()
    if not set(options.workloads) <= set(WORKLOADS):
        parser.error(f"{options.workloads}: the workloads are letters from {''.join(WORKLOADS)}.")
    for name in [options.table] if options.table else tables:
        tables[name](options.workloads)
        print()


if __name__ == "__main__":
    main()
