"""An export against `predictive`, in torch and in onnxruntime."""

import pickle
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

import laplacebnn as lb
from laplacebnn.estimators.encoder import Encoder
from laplacebnn.estimators.frames import read_columns
from laplacebnn.estimators.marks import marked, unmarked
from laplacebnn.likelihoods.general.calibration import Calibration, Noise, NoiseTerm, Widening
from laplacebnn.shipping.portable import PORTABLE
from tests.problems import close, randn

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
X = randn(60, 3, seed=0)
Y = X[:, :1].sin() + 0.1 * (1 + X[:, 2:].abs()) * randn(60, 1, seed=1)
CLASSES = (X[:, 0] > 0).long() + (X[:, 1] > 0).long()
COUNTS = (3 * Y.exp()).round()
#: Inside the data, and far beyond.
NEW = randn(9, 3, seed=2) * torch.logspace(-1, 1, 9)[:, None]
AS_TRAINED = lb.Laplace(optimizer=None)
SHORT = lb.Evidence(max_rounds=3)


class Own(nn.Module):
    def __init__(self, outputs=1, tail=torch.squeeze):
        super().__init__()
        self.body = nn.Linear(3, 6)
        self.head = nn.Linear(6, outputs)
        self.tail = tail

    def forward(self, x):
        return self.tail(self.head(self.body(x).tanh()))


class Branching(Own):
    def forward(self, x):
        return super().forward(x if x.abs().max() < 100 else x / 2)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, ids, mask):
        return {"logits": self.head((self.embedding(ids) * mask[..., None]).sum(1))}


def doubled(output):
    return 2 * output


def last_layer(network, y=Y, likelihood=None, structure="full", x=X):
    model = lb.Model(network.double(), likelihood).restrict("last_layer")
    return lb.fit(model, (x, y), lb.Laplace(structure=structure, optimizer=None))


def perceptron(y=Y, likelihood=None, outputs=1, structure="full", activation="tanh"):
    model = lb.Model(lb.mlp(3, 4, outputs, activation=activation, seed=0), likelihood)
    return lb.fit(model, (X, y), lb.Laplace(structure=structure, tune=SHORT))


def calibrated(post):
    """With every correction that a fit can choose."""
    terms = (NoiseTerm(0, 2, (-1.0, 0.0, 1.0), (0.5, -0.5, 1.0)), NoiseTerm(0, None, (0.0, 1.0), (0.0, 0.7)))
    widening = Widening((-2.0,) * 3, (2.0,) * 3, ((0.3,), (0.2,), (0.1,)))
    calibration = Calibration(1.0, 0.8, 5.0, Noise((0.02,), terms), 1.7, widening)
    return type(post)(post.quadratic, post.method, replace(post.info, calibration=calibration))


def answers(predictive):
    return [predictive.probs] if predictive.likelihood.is_classification else [predictive.mean, predictive.std]


def assert_same(found, expected, tolerance=1e-8):
    for own, wanted in zip(tree_leaves(found), expected, strict=True):
        torch.testing.assert_close(torch.as_tensor(own), wanted, rtol=tolerance, atol=tolerance * 1e-3)


QUICK = {
    "last layer": lambda: calibrated(last_layer(Own())),
    "Kronecker classes": lambda: last_layer(Own(3), CLASSES, lb.Categorical(), "kron"),
    "labels": lambda: last_layer(Own(2), (X[:, :2] > 0).double(), lb.Bernoulli(), "diag"),
    "perceptron": lambda: calibrated(perceptron()),
    "mixture": lambda: lb.mix([last_layer(Own()), last_layer(nn.Linear(3, 1))], [0.3, 0.7]),
}
SLOW = {
    "400 classes": lambda: last_layer(Own(400), CLASSES, lb.Categorical(), "kron"),
    "matrix-free": lambda: last_layer(Own(), structure="matrix_free"),
    "a tail": lambda: last_layer(Own(tail=doubled)),
    "log-softmax": lambda: last_layer(Own(3, nn.LogSoftmax(1)), CLASSES, lb.Categorical()),
    "last layer of counts": lambda: last_layer(Own(), COUNTS, lb.Poisson()),
    "wide": lambda: lb.fit(lb.Model(lb.wide(3, 1, 64)), (X, Y)),
    "perceptron of classes": lambda: perceptron(CLASSES, lb.Categorical(), 3, "kron", "relu"),
    "two outputs": lambda: perceptron(torch.cat([Y, Y * Y], 1), None, 2, "diag", "softplus"),
    "low rank": lambda: perceptron(structure=lb.LowRank(5), activation="gelu"),
    "heteroscedastic": lambda: perceptron(Y, lb.HeteroscedasticGaussian(), 2, activation="silu"),
    "Student": lambda: perceptron(Y, lb.StudentT()),
    "negative binomial": lambda: perceptron(COUNTS, lb.NegativeBinomial()),
    "Weibull": lambda: perceptron(Y.exp(), lb.Weibull()),
}
FITS = QUICK | SLOW


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(name, marks=slow) for name in SLOW)])
def test_an_export_equals_predictive_inside_and_beyond_the_data(case):
    post = FITS[case]()
    module = lb.export(post)
    # More rows than take the quick path of a last layer.
    for x in (NEW[:1], NEW, torch.cat([X, NEW])):
        assert_same(module(x), answers(post.predictive(x)))
    pickled = pickle.dumps(module)
    assert b"laplacebnn" not in pickled
    assert_same(pickle.loads(pickled)(NEW), answers(post.predictive(NEW)))


def test_a_few_rows_of_a_last_layer_get_what_they_get_among_many():
    post = QUICK["last layer"]()
    few, many = post.predictive(NEW), post.predictive(torch.cat([NEW, X]))
    for name in ("mean", "std", "epistemic_variance"):
        close(getattr(few, name), getattr(many, name)[:9])
    close(few.interval()[1], many.interval()[1][:9])


def test_later_predictions_run_the_module_once():
    post = last_layer(Own())
    post.predictive(NEW[:1])
    calls = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: calls.append(type(module))):
        assert post.predictive(NEW[1:2]).std.shape == (1, 1)
    assert calls.count(Own) == 1


def test_a_module_keeps_its_own_branches_or_is_refused():
    post = last_layer(Branching())
    assert_same(lb.export(post)(1e3 * NEW), answers(post.predictive(1e3 * NEW)))
    with pytest.raises(ValueError, match="branches on the values of x"):
        lb.export(last_layer(Branching(), COUNTS, lb.Poisson()))


def test_named_inputs_of_any_length():
    x = {"ids": torch.randint(9, (60, 5)), "mask": torch.randint(2, (60, 5))}
    post = last_layer(Tokens(), CLASSES, lb.Categorical(), x=x)
    shorter = {name: own[:4, :3] for name, own in x.items()}
    assert_same(lb.export(post)(shorter), answers(post.predictive(shorter)))


@slow
def test_an_export_of_the_dual_form_holds_no_training_row():
    x = randn(200, 30, seed=0)
    model = lb.Model(lb.mlp(30, (80, 80), 1, seed=0), lb.Gaussian(10.0), lb.Prior(alpha=1.0))
    post = lb.fit(model, (x, x[:, :1]), lb.Laplace(structure="full", optimizer=None, tune=None))
    module = lb.export(post)
    assert_same(module(2 * x[:3]), answers(post.predictive(2 * x[:3])))
    assert not any(torch.isin(x, own.double()).any() for own in module.state_dict().values())


def test_what_cannot_be_exported_is_refused_with_what_can():
    refused = {
        "no perceptron": lb.fit(lb.Model(Own().double()), (X, Y), AS_TRAINED),
        "formula": lb.fit(lb.curve(lambda x, a: a * x[:, 0], {"a": 1.0}), (X, Y)),
        "A SimpleNamespace": SimpleNamespace(),
    }
    for cause, fitted in refused.items():
        with pytest.raises((TypeError, ValueError), match=f"{cause}.*last_layer"):
            lb.export(fitted)
    with pytest.raises(ValueError, match="not fitted"):
        lb.export(lb.BayesianMLPRegressor())


def test_the_rewritten_error_function_is_scipys():
    x = torch.linspace(-8, 8, 1001, dtype=torch.float64)
    close(PORTABLE[torch.ops.aten.erf.default](x), special.erf(x.numpy()), 1e-13)


def table(rows=600):
    """With groups, pooled levels, a constant, holes and dates."""
    random = np.random.default_rng(0)
    site = random.zipf(1.2, rows).clip(max=90)
    frame = pd.DataFrame(
        {
            "site": [f"s{own}" for own in site],
            "arm": random.choice(["a", "b"], rows),
            "dose": random.normal(size=rows),
            "age": np.where(random.random(rows) < 0.1, np.nan, random.normal(50, 10, rows)),
            "lot": 7.0,
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(300, size=rows), "D"),
        }
    )
    return frame, np.exp(np.sin(site) + 0.5 * frame.dose + 0.2 * random.normal(size=rows))


def spoiled(frame):
    later = frame[:80].copy()
    for row, name in enumerate(later):
        later.loc[row, name] = None
    later.loc[10, ["site", "arm"]] = "new"
    later.loc[11, "lot"] = 8.0
    later.loc[12, "dose"] = 40.0
    later.loc[13, "dose"] = frame.dose.median()
    return later


def test_the_standardised_table_carries_every_level_and_unknown_cell():
    frame = table()[0]
    encoder = Encoder.fit(read_columns(frame), torch.ones(len(frame), dtype=torch.float64))[0]
    features = encoder(read_columns(spoiled(frame)))
    assert encoder.columns[0].pooled and features.unknown.sum() == 8
    found = unmarked(encoder, marked(encoder, features))
    assert torch.equal(found.unknown, features.unknown)
    close(found.cells, features.cells, 1e-10)
    # Rounding loses which pooled level a row has, which then counts as unknown and not as another.
    levels = unmarked(encoder, marked(encoder, features).float().double()).cells[:, 0]
    assert torch.equal(levels, features.cells[:, 0].where(features.cells[:, 0] < len(encoder.columns[0].levels), -1))


RUN_ALONE = """
import sys
sys.modules["laplacebnn"] = sys.modules["torch"] = None
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
inputs = zip(session.get_inputs(), numpy.load("x.npz").values())
numpy.savez("results.npz", *session.run(None, {own.name: x for own, x in inputs}))
"""


def in_onnxruntime(module, example, x, folder):
    free_rows = tree_map(lambda _: {0: torch.export.Dim("rows")}, example)
    program = torch.export.export(module, (example,), dynamic_shapes=(free_rows,))
    torch.onnx.export(program, f=folder / "model.onnx", verbose=False)
    np.savez(folder / "x.npz", *tree_leaves(x))
    subprocess.run([sys.executable, "-c", RUN_ALONE], cwd=folder, check=True)
    return list(np.load(folder / "results.npz").values())


@slow
@pytest.mark.parametrize("case", FITS)
def test_onnxruntime_gives_the_same_without_the_library(case, tmp_path):
    post = FITS[case]()
    assert_same(in_onnxruntime(lb.export(post), X[:4], NEW, tmp_path), answers(post.predictive(NEW)), 1e-5)


@slow
@pytest.mark.parametrize("kind", ["regressor", "classifier"])
def test_an_estimator_is_exported_with_its_groups_levels_and_holes(kind, tmp_path):
    frame, y = table()
    if kind == "regressor":
        model = lb.BayesianMLPRegressor(random_state=0).fit(frame, y, groups=frame.site)
    else:
        model = lb.BayesianMLPClassifier(random_state=0).fit(frame, np.digitize(y, [0.7, 2]))
    later = spoiled(frame)
    x = model.standardise(later)
    module = lb.export(model)
    assert_same(module(x), answers(model.predictive(later)))
    assert_same(in_onnxruntime(module, x[:4], x, tmp_path), answers(model.predictive(later)), 1e-5)
