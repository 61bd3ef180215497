"""Data as users hold it gives the clean result, or an error that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

import laplacebnn as lb
from tests.problems import AS_GIVEN, blobs, close, small_model, wave

X, Y = wave(40)
ORDER = torch.randperm(40, generator=torch.Generator().manual_seed(0))
CONTAINERS = {
    "arrays": (X.numpy(), Y.numpy()),
    "flat targets": (X, Y[:, 0]),
    "lists": (X.tolist(), Y[:, 0].tolist()),
    "pandas": (pd.DataFrame(X.numpy(), columns=["a", "b"]), pd.Series(Y[:, 0].numpy())),
    "polars": (pl.DataFrame(X.numpy()), pl.Series(Y[:, 0].numpy())),
    "reversed view": (X.numpy()[::-1], Y.numpy()[::-1]),
    "shuffled": (X[ORDER], Y[ORDER]),
    "dataset": TensorDataset(X, Y),
    "loader that shuffles": DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True),
    "two batches": [(X[:13], Y[:13]), (X[13:], Y[13:])],
}


@pytest.fixture(scope="module")
def clean():
    return lb.fit(small_model(), (X, Y))


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_whole_fit_does_not_depend_on_container_order_or_batches(clean, name):
    post = lb.fit(small_model(), CONTAINERS[name])
    close(post.log_evidence, clean.log_evidence)
    close(post.predictive(X).variance, clean.predictive(X).variance)


@given(st.integers(1, 45), st.sampled_from(["ggn", "exact"]))
def test_curvature_does_not_depend_on_the_batch_size(batch_size, curvature):
    method = lb.Laplace(curvature=curvature, optimizer=None, tune=None)
    loader = DataLoader(TensorDataset(X, Y), batch_size=batch_size, shuffle=True)
    close(lb.fit(small_model(), loader, method).covariance(), lb.fit(small_model(), (X, Y), method).covariance())


def test_float64_arrays_and_integer_targets_serve_a_float32_network():
    model, y = lb.Model(lb.mlp(2, 4, 1, dtype=torch.float32, seed=0)), (3 * Y).long()
    expected = lb.fit(model, (X.float(), y.float()), AS_GIVEN).predictive(X.float())
    found = lb.fit(model, (X.numpy(), y.numpy()), AS_GIVEN).predictive(X.numpy())
    assert torch.equal(found.log_prob(y), expected.log_prob(y.float()))
    assert found.variance.dtype == torch.float32


def test_a_network_with_flat_outputs_equals_one_with_a_column():
    net = lb.mlp(2, 6, 1, seed=0)
    flat = torch.nn.Sequential(*net, torch.nn.Flatten(0))
    close(*(lb.fit(lb.Model(n), (X, Y), AS_GIVEN).predictive(X).variance for n in (flat, net)))


def test_class_labels_in_any_spelling():
    (x, y), model = blobs(30), small_model(2, (4,), 3, lb.Categorical())
    expected = lb.fit(model, (x, y), AS_GIVEN)
    for labels in (y.double(), y[:, None], y.to(torch.uint8), torch.eye(3)[y], pd.get_dummies(y.numpy())):
        post = lb.fit(model, (x, labels), AS_GIVEN)
        close(post.log_evidence, expected.log_evidence)
        close(post.predictive(x).log_prob(labels), expected.predictive(x).log_prob(y))


def spoiled(values, value):
    values = values.clone()
    values[17, -1] = value
    return values


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((spoiled(X, np.nan), Y), "x holds NaN.*row 17, column 1"),
        ((X, spoiled(Y, np.inf)), "y holds infinity at row 17"),
        ((pd.DataFrame({"a": X[:, 0], "b": pd.array([None] + [1] * 39, dtype="Int64")}), Y), "NaN.*column 'b'"),
        ((X[:0], Y[:0]), "no rows"),
        ([], "no rows"),
        ((X, Y[:-1]), "40 rows but y has 39"),
        ((X[:, :1], Y), "first layer takes 2 inputs"),
        ((pd.DataFrame({"a": X[:, 0], "town": ["Ely"] * 40}), Y), "'town'.*text"),
        ((X, Y.expand(-1, 2)), "shape"),
        (iter([(X, Y)]), "one-shot"),
    ],
)
def test_bad_data_names_the_cause(data, cause):
    with pytest.raises(ValueError, match=cause):
        lb.fit(small_model(), data)


def test_targets_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="shape"):
        lb.fit(small_model(outputs=2), (X, Y))


@pytest.mark.parametrize(
    ("likelihood", "outputs", "labels"),
    [(lb.Bernoulli(), 1, Y.sign()), (lb.Categorical(), 2, Y.sign()), (lb.Categorical(), 2, (Y > 0) + 1)],
)
def test_labels_out_of_range_are_refused(likelihood, outputs, labels):
    with pytest.raises(ValueError, match="Recode"):
        lb.fit(small_model(2, (3,), outputs, likelihood), (X, labels))


def test_a_loader_that_drops_rows_is_warned_of():
    with pytest.warns(lb.FitWarning, match="drop_last"):
        lb.fit(small_model(), DataLoader(TensorDataset(X, Y), batch_size=7, drop_last=True), AS_GIVEN)


def test_columns_in_another_order_are_refused():
    frame, target = CONTAINERS["pandas"]
    with pytest.raises(ValueError, match="same order"):
        lb.fit(small_model(), (frame, target), AS_GIVEN).predictive(frame[["b", "a"]])


@pytest.mark.parametrize(
    ("data", "cause"),
    [((1000 * X, Y), "x is far from unit"), ((X, 1e-4 * Y), "y is far from unit"), ((X, 0 * Y + 1), "constant")],
)
def test_awkward_scales_are_warned_of(data, cause):
    with pytest.warns(lb.FitWarning) as caught:
        post = lb.fit(small_model(alpha=1.0), data)
    assert cause in str(caught[0].message)
    assert post.predictive(data[0]).std.isfinite().all()
