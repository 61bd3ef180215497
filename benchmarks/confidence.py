"""A trained classifier's default error bars, with no validation rows, beside the textbook Laplace predictive."""

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import laplacebnn as lb
from benchmarks.datasets import data_folder
from benchmarks.measuring import print_header, print_row
from benchmarks.networks import lenet, train_classifier
from benchmarks.safeguards.cases import load


def clothes():
    """Training and test rows of Fashion-MNIST, and digits as the foreign inputs."""
    fashion, digits = (np.load(data_folder() / "images" / f"{name}.npz") for name in ("fashion_mnist_2k", "mnist_5k"))
    x = torch.tensor(fashion["x"])[:, None] / 255
    y = torch.tensor(fashion["y"]).long()
    return (x[:1500], y[:1500]), (x[1500:], y[1500:]), torch.tensor(digits["x_test"][::2])[:, None] / 255


def table(name, rows):
    """Training and test rows, and Gaussian noise of five standard deviations as the foreign inputs."""
    split = load(name, rows, seed=0)
    x, x_test = (torch.tensor(part).float() for part in (split.x, split.x_test))
    return (x, torch.tensor(split.y)), (x_test, torch.tensor(split.y_test)), 5 * torch.randn_like(x_test)


def relu_mlp(inputs, width, classes):
    return nn.Sequential(nn.Flatten(), *lb.mlp(inputs, (width, width), classes, activation="relu").float())


CASES = {
    "LeNet, Fashion-MNIST": (clothes, lenet),
    "784-128-128-10, Fashion-MNIST": (clothes, lambda: relu_mlp(784, 128, 10)),
    "30-64-64-2, breast cancer": (lambda: table("cancer", 300), lambda: relu_mlp(30, 64, 2)),
    "22-64-64-2, credit": (lambda: table("credit", 2000), lambda: relu_mlp(22, 64, 2)),
}


def nll(probs, y):
    return f"{-probs[torch.arange(len(y)), y].log().mean():.3f}"


def auroc(near, far):
    """How well the mutual information tells foreign inputs from test rows."""
    doubt = torch.cat([near.mutual_information(), far.mutual_information()])
    return f"{roc_auc_score(np.arange(len(doubt)) >= len(near.probs), doubt):.2f}"


def main():
    print_header("network and data", "NLL: plain", "textbook", "default", "AUROC: textbook", "default", "temperature")
    for name, (read, build) in CASES.items():
        torch.manual_seed(0)
        train, (x, y), foreign = read()
        net = train_classifier(build(), *train)
        losses = [nll(net(x).detach().softmax(1), y)]
        areas = []
        for calibrate in (False, True):
            method = lb.Laplace(structure="kron", optimizer=None, calibrate=calibrate)
            posterior = lb.fit(lb.Model(net, lb.Categorical()), train, method, progress=False)
            near, far = (posterior.predictive(rows, progress=False) for rows in (x, foreign))
            losses.append(nll(near.probs, y))
            areas.append(auroc(near, far))
        print_row(name, *losses, *areas, f"{posterior.calibration.temperature:.2f}")


if __name__ == "__main__":
    main()
