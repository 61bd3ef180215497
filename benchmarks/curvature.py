"""Curvature, tuning and prediction for trained networks, against laplace-torch at its best settings."""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import laplacebnn as lb
from benchmarks.flops import flop_limit
from benchmarks.measuring import DEVICE, in_fresh_process, print_header, print_row, timed, with_peak_memory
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


def _wide():
    return lb.mlp(784, (256, 128), 10, activation="relu", dtype=torch.float32)


def _head():
    return nn.Sequential(nn.ReLU(), nn.Linear(512, 100))


WORKLOADS = {
    "A": Workload(lambda: lb.mlp(8, (50,), 1), (8,), 8000, 1000, "full", (1000, 1000)),
    "B": Workload(lambda: lb.mlp(16, (50, 50), 1), (16,), 2000, 1000, "full", (1000, 1000)),
    "C": Workload(_wide, (784,), 5000, 200, "kron", (1000, 1)),
    "D": Workload(_wide, (784,), 5000, 200, "diag", (500, 1)),
    "E": Workload(lenet, (1, 28, 28), 1000, 100, "kron", (100, 3)),
    "F": Workload(lenet, (1, 28, 28), 1000, 100, "diag", (100, 3)),
    "G": Workload(_head, (512,), 2000, 200, "kron", (1000, 1), last_layer=True),
    "H": Workload(_head, (512,), 2000, 200, "diag", (500, 1), last_layer=True),
    "I": Workload(resnet18, (3, 32, 32), 500, 50, "kron", (50, 50), last_layer=True),
    "J": Workload(resnet18, (3, 32, 32), 500, 50, "kron", (50, 1)),
}
#: On one thread the peer takes most of a minute to predict each row of J.
DEFAULT = "ABCDEFGHI" if DEVICE.type == "cpu" else "ABCDEFGHIJ"
PEER_STEPS = 100


def problem(name, test_factor=1):
    work = WORKLOADS[name]
    torch.manual_seed(0)
    net = work.network()
    dtype = next(net.parameters()).dtype
    x, x_test = (torch.randn(rows, *work.shape, dtype=dtype) for rows in (work.rows, test_factor * work.test_rows))
    with torch.no_grad():
        output = net(x)
    real = output.shape[1] == 1
    y = output + 0.3 * torch.randn_like(output) if real else torch.distributions.Categorical(logits=output).sample()
    return work, *(part.to(DEVICE) for part in (net, x, y, x_test))


def our_fit(work, net, x, y):
    model = lb.Model(net, lb.Gaussian(1.0) if y.is_floating_point() else lb.Categorical())
    model = model.restrict("last_layer") if work.last_layer else model
    method = lb.Laplace(structure=work.structure, optimizer=None, tune=None, calibrate=False)  # as the peer does
    return lb.fit(model, (x, y), method, progress=False)


def our_prediction(posterior, x):
    predictive = posterior.predictive(x, progress=False)
    return predictive.probs if posterior.beta is None else predictive.variance


def ours(work, net, x, y, x_test):
    posterior, curvature = timed(our_fit, work, net, x, y)
    tuned, tuning = timed(lb.tune, posterior, lb.Evidence(fixed="beta"))
    return curvature, tuning, timed(our_prediction, tuned, x_test)[1]


def peer_fit(work, net, x, y):
    from laplace import Laplace
    from laplace.curvature import AsdlGGN

    kind = "regression" if y.is_floating_point() else "classification"
    posterior = Laplace(net, kind, "last_layer" if work.last_layer else "all", work.structure, backend=AsdlGGN)
    dataset = torch.utils.data.TensorDataset(x, y)
    batches = torch.arange(len(x)).split(work.peer_batches[0])  # whole slices, with no collation row by row
    posterior.fit(torch.utils.data.DataLoader(dataset, sampler=batches, batch_size=None))
    return posterior


def peer(work, net, x, y, x_test):
    runs = [timed(peer_fit, work, net, x, y) for _ in range(2)]
    posterior, curvature = runs[0][0], min(seconds for _, seconds in runs)
    # Each step of its search factorises the full matrix again, so on a large one a few steps are extrapolated.
    steps = 3 if work.structure == "full" and posterior.n_params > 1000 else PEER_STEPS
    options = {"pred_type": "glm", "n_steps": steps, "prior_structure": "scalar"}
    tuning = timed(lambda: posterior.optimize_prior_precision(**options))[1] * PEER_STEPS / steps
    return curvature, tuning, timed(lambda: [posterior(rows) for rows in x_test.split(work.peer_batches[1])])[1]


def measure_ours(name):
    arguments = problem(name)
    memory = with_peak_memory(ours, *arguments)[1]
    return (
        np.min([ours(*arguments) for _ in range(5)], 0),
        memory,
        flop_limit(ours, *arguments) if DEVICE.type == "cpu" else None,
    )


def measure_peer(name):
    """Its times and memory, and how far its evidence and output variances are from ours."""
    warnings.simplefilter("ignore")
    work, net, x, y, x_test = problem(name)
    torch.set_default_dtype(x.dtype)
    theirs, mine = peer_fit(work, net, x[:200], y[:200]), our_fit(work, net, x[:200], y[:200])
    evidence = abs(float(theirs.log_marginal_likelihood()) / mine.log_evidence - 1)
    variance = theirs._glm_predictive_distribution(x_test[:2])[1].diagonal(dim1=1, dim2=2)
    gap = max(evidence, float((variance / mine.predictive(x_test[:2]).output_variance - 1).abs().max()))
    del theirs, mine
    return *with_peak_memory(peer, work, net, x, y, x_test), gap


def measure_prediction(name, factor):
    work, net, x, y, x_test = problem(name, factor)
    posterior = our_fit(work, net, x, y)
    our_prediction(posterior, x_test[:3])
    memory = with_peak_memory(our_prediction, posterior, x_test)[1]
    return min(timed(our_prediction, posterior, x_test)[1] for _ in range(2)), memory


def main(names):
    parts = ("curvature, ms", "tuning, ms", "prediction, ms")
    print_header("", *parts, "curvature ratio", "total ratio", "peak MiB", "times the flop limit", "difference")
    for name in names:
        mine, memory, limit = in_fresh_process(measure_ours, name)
        theirs, their_memory, gap = in_fresh_process(measure_peer, name)
        times = (f"{1e3 * one:,.0f} / {1e3 * other:,.0f}" for one, other in zip(mine, theirs))
        ratios = f"{theirs[0] / mine[0]:.1f}x", f"{sum(theirs) / sum(mine):,.1f}x"
        same = "" if WORKLOADS[name].structure == "kron" else f"{gap:.0e}"
        print_row(
            name,
            *times,
            *ratios,
            f"{memory:.0f} / {their_memory:.0f}",
            f"{sum(mine) / limit:.1f}" if limit else "",
            same,
        )
    print()
    print_header("", "test rows", "prediction, ms", "peak MiB")
    for name in (name for name in "ACEG" if name in names):
        for factor in (10, 100):
            seconds, memory = in_fresh_process(measure_prediction, name, factor)
            print_row(name, f"{factor * WORKLOADS[name].test_rows:,}", f"{1e3 * seconds:,.0f}", f"{memory:.0f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else DEFAULT)
