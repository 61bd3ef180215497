"""Calibration and the detection of foreign images, for a LeNet trained on 3,000 MNIST digits.

`python -m benchmarks.digits 0 2 kron ekfac` runs those seeds and methods. By default only the first seed runs.
"""

import copy
import sys
import warnings
from functools import partial

import numpy as np
import torch
from laplace import Laplace
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy

import laplacebnn as lb
from benchmarks.batches import Batches
from benchmarks.datasets import data_folder
from benchmarks.laplace_backend import AsdlWithFuncJacobians
from benchmarks.measuring import chosen, mean_seconds, print_header, print_row, time_in_turn
from benchmarks.networks import lenet, train_classifier

SEEDS = 3
#: The peer's fastest batches, for its fit and for its Jacobians.
PEER_FIT_BATCH = 250
PEER_BATCH = 2


def images(seed):
    """Training, validation and test pairs, and the foreign images."""
    digits, fashion = (np.load(data_folder() / "images" / f"{name}.npz") for name in ("mnist_5k", "fashion_mnist_2k"))
    x, x_test, foreign = (torch.tensor(a)[:, None] / 255 for a in (digits["x_train"], digits["x_test"], fashion["x"]))
    y, y_test = (torch.tensor(digits[name]).long() for name in ("y_train", "y_test"))
    train, held = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed)).split(3000)
    return (x[train], y[train]), (x[held], y[held]), (x_test, y_test), foreign[:1000]


@torch.no_grad()
def plain(net, train, validation):
    return lambda x: net(x).softmax(1).detach()


@torch.no_grad()
def temperature(net, train, validation):
    logits = net(validation[0])
    factor = minimize_scalar(lambda t: cross_entropy(t * logits, validation[1]).item(), bounds=(0.1, 10)).x
    return lambda x: (factor * net(x)).softmax(1).detach()


def peer(net, train, validation):
    """Its own grid search would find every Jacobian again at each alpha, for the same answer in an hour."""
    net = copy.deepcopy(net)  # the peer leaves gradients and attributes on it
    posterior = Laplace(net, "classification", "all", "kron", backend=AsdlWithFuncJacobians)
    posterior.fit(Batches(*train, PEER_FIT_BATCH))
    alphas, losses = torch.logspace(-1, 4, 11), torch.zeros(11)
    for x, y in Batches(*validation, PEER_BATCH):
        jacobian, logits = posterior.backend.jacobians(x)
        for index, alpha in enumerate(alphas):
            posterior.prior_precision = alpha
            variance = posterior.functional_variance(jacobian).diagonal(dim1=1, dim2=2)
            losses[index] += cross_entropy(logits / (1 + np.pi / 8 * variance).sqrt(), y, reduction="sum").item()
    posterior.prior_precision = alphas[losses.argmin()]
    return lambda x: torch.cat([posterior(rows) for rows in x.split(PEER_BATCH)])


def ours(net, train, validation, structure, subset=None):
    method = lb.Laplace(structure=structure, optimizer=None, tune=None)
    model = lb.Model(net, lb.Categorical(), lb.Prior(alpha=10.0))
    posterior = lb.fit(model if subset is None else model.restrict(subset), train, method, progress=False)
    posterior = lb.tune(posterior, validation=validation, progress=False)
    return lambda x: posterior.predictive(x, progress=False).probs


def scores(predict, test, foreign):
    """NLL, expected calibration error over 15 bins, and the AUROC of the entropy."""
    probs, y = predict(test[0]), test[1]
    confidence, guess = probs.max(1)
    error = torch.bincount((15 * confidence).long().clamp(max=14), confidence - (guess == y).float()).abs().sum()
    entropy = torch.special.entr(torch.cat([probs, predict(foreign)])).sum(1)
    auroc = roc_auc_score(np.arange(len(entropy)) >= len(y), entropy)
    return -probs[torch.arange(len(y)), y].log().mean().item(), error.item() / len(y), auroc


def made_ready(method, case):
    """Fit and tune, and predict one row, which forces any work that the method puts off."""
    net, train, validation = case
    predict = method(net, train, validation)
    predict(validation[0][:1])
    return predict


def main():
    methods = {"plain": plain, "temperature": temperature, "laplace-torch": peer}
    methods |= {name: partial(ours, structure=name) for name in ("kron", "ekfac", "diag", "matrix_free")}
    methods["Nystrom"] = partial(ours, structure=lb.Nystrom())
    methods["MostUncertain"] = partial(ours, structure="full", subset=lb.MostUncertain(1000))
    seeds, names = chosen(range(SEEDS), methods)
    if not any(word.isdigit() for word in sys.argv[1:]):
        seeds = seeds[:1]
    warnings.filterwarnings("ignore", module="laplace|asdl|torch")
    cases = []
    tests = []
    for seed in seeds:
        train, validation, test, foreign = images(seed)
        torch.manual_seed(seed)
        cases.append((train_classifier(lenet(), *train), train, validation))
        tests.append((test, foreign))

    net, train, validation = cases[0]
    small = net, tuple(part[:50] for part in train), tuple(part[:6] for part in validation)
    print_header("", "NLL", "calibration error", "AUROC", "seconds to fit and tune")
    for name in names:  # each row is printed once it is known, since some take minutes
        [side] = time_in_turn({name: partial(made_ready, methods[name])}, cases, repeats=1, warm_up=small).values()
        values = np.mean([scores(timing.result, *test) for timing, test in zip(side, tests)], 0)
        print_row(name, *(f"{value:.4f}" for value in values), f"{mean_seconds(side):.1f}")


if __name__ == "__main__":
    main()
