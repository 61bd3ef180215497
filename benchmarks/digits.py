"""Calibration and the detection of foreign images, for a LeNet trained on 3,000 MNIST digits."""

import warnings

import numpy as np
import torch
from laplace import Laplace
from laplace.curvature import AsdlGGN
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import laplacebnn as lb
from benchmarks.datasets import data_folder
from benchmarks.measuring import print_header, print_row, timed
from benchmarks.networks import lenet, train_classifier

SEEDS = 3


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
    posterior = Laplace(net, "classification", "all", "kron", backend=AsdlGGN)
    posterior.fit(DataLoader(TensorDataset(*train), batch_size=100))
    alphas, losses = torch.logspace(-1, 4, 11), torch.zeros(11)
    for x, y in zip(validation[0].split(3), validation[1].split(3)):
        jacobian, logits = posterior.backend.jacobians(x)
        for index, alpha in enumerate(alphas):
            posterior.prior_precision = alpha
            variance = posterior.functional_variance(jacobian).diagonal(dim1=1, dim2=2)
            losses[index] += cross_entropy(logits / (1 + np.pi / 8 * variance).sqrt(), y, reduction="sum").item()
    posterior.prior_precision = alphas[losses.argmin()]
    return lambda x: torch.cat([posterior(rows) for rows in x.split(3)])


def ours(net, train, validation):
    method = lb.Laplace(structure="kron", optimizer=None, calibrate=False)
    posterior = lb.fit(lb.Model(net, lb.Categorical()), train, method, progress=False)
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


def main():
    warnings.filterwarnings("ignore", module="laplace|asdl|torch")
    methods = {"plain network": plain, "temperature scaling": temperature, "laplace-torch": peer, "laplacebnn": ours}
    results = {name: [] for name in methods}
    for seed in range(SEEDS):
        train, validation, test, foreign = images(seed)
        torch.manual_seed(seed)
        net = train_classifier(lenet(), *train)
        for name, method in methods.items():
            predict, seconds = timed(method, net, train, validation)
            results[name].append((*scores(predict, test, foreign), seconds))
    print_header("", "NLL", "calibration error", "AUROC", "seconds to fit and tune")
    for name, rows in results.items():
        *values, seconds = np.mean(rows, 0)
        print_row(name, *(f"{value:.4f}" for value in values), f"{seconds:.1f}")


if __name__ == "__main__":
    main()
