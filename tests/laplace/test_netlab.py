"""Five small networks, against the numbers that Netlab (Nabney and Bishop) computes from the exact Hessian."""

import json
from pathlib import Path

import pytest
import torch

import laplacebnn as lb
from laplacebnn.evidence.updates import MacKayUpdate
from tests.problems import close

CASES = json.loads(Path(__file__).with_name("netlab.json").read_text())


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_agrees_with_netlab(case):
    state, expected = {name: tensor(value) for name, value in case["state_dict"].items()}, case["expected"]
    net = lb.mlp(state["0.weight"].shape[1], len(state["0.bias"]), len(state["2.bias"]))
    net.load_state_dict(state)
    kinds = {"binary": lb.Bernoulli(), "classification": lb.Categorical()}
    likelihood = kinds.get(case["likelihood"]) or lb.Gaussian(case["beta"])
    prior = lb.Prior(case["alpha"], groups="ard" if isinstance(case["alpha"], list) else "all")
    method = lb.Laplace(curvature="exact", optimizer=None, tune=None)
    post = lb.fit(lb.Model(net, likelihood, prior), (case["x"], case["y"]), method)
    pred = post.predictive(case["x_test"])
    stepped = MacKayUpdate()(post.quadratic).model
    found = {
        "hessian_eigenvalues": post.eigenvalues.flip(0) / (post.beta or 1),
        "gamma": post.gamma.sum(),
        "next_alpha": stepped.alpha,
        "next_beta": stepped.beta,
        "mean": pred.mean,
        "variance": pred.variance,
        "probit_probs": pred.mean,
        "log_evidence": post.log_evidence,
    }
    for name, value in expected.items():
        if not name.endswith("_unclipped"):
            close(torch.as_tensor(found[name], dtype=torch.float64).flatten(), tensor(value).flatten())
    assert post.clipped == sum(value < -1e-10 for value in expected["hessian_eigenvalues"])
