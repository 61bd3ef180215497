"""By default no file or pickle holds a training row, and an update says what it cannot do without them."""

import json
import pickle

import numpy as np
import pytest
import torch
from safetensors import safe_open

import laplacebnn as lb
from laplacebnn.estimators.members import Member
from laplacebnn.likelihoods.noise import NoiseLikelihood
from tests.problems import blobs, close, plane, randn, small_model, wave


class Laplacian(NoiseLikelihood):
    def distribution(self, output):
        return torch.distributions.Normal(output, self.beta_like(output).rsqrt())


def fit(model, data, **options):
    return lb.fit(model, data, lb.Laplace(**options))


def uneven(rows=150):
    x, y = wave(rows, noise=0.0)
    return x, y + 0.1 * (0.8 * x[:, :1]).exp() * randn(rows, 1, seed=3)


FITS = {
    "full": lambda: (small_model(), wave(40), {}),
    "dual": lambda: (small_model(hidden=20), wave(40), {}),
    "dual, two betas": lambda: (small_model(3, 20, 2), plane(20, outputs=2), {}),
    "dual, classes": lambda: (small_model(2, 20, 3, lb.Categorical()), blobs(30), {}),
    "linear, dual": lambda: (small_model(30, ()), plane(25, 30), {}),
    "wide": lambda: (lb.Model(lb.wide(2, 1, 128)), wave(20), {}),
    "Nystrom": lambda: (small_model(), wave(40), {"structure": lb.Nystrom(20)}),
    "own noise": lambda: (small_model(2, (), 1, Laplacian()), wave(40), {}),
    "uneven noise": lambda: (small_model(), uneven(), {}),
    "curve": lambda: (lb.curve(line, {"a": 0.0, "b": 1.0}), wave(40, 1), {}),
}


def line(x, a, b):
    return a + b * x


def numbers_in(path):
    """Every number of a file, from its tensors and from its tree."""
    found = []
    with safe_open(path, "np") as file:
        json.loads(file.metadata()["tree"], parse_float=lambda text: found.append(float(text)))
        return np.concatenate([found, *(file.get_tensor(key).ravel() for key in file.keys())])  # noqa: SIM118


def count_found(values, path):
    """Count the values that are in the file, as given or standardised."""
    values = values[:, None] if values.ndim == 1 else values
    standardised = (values - values.mean(0)) / values.std(0, correction=0)
    numbers = numbers_in(path)
    return sum(np.isin(own.numpy().round(10), numbers.round(10)).sum() for own in (values, standardised))


@pytest.mark.parametrize("name", FITS)
@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
def test_no_row_is_saved_unless_asked_for(name, tmp_path):
    model, (x, y), options = FITS[name]()
    post = fit(model, (x, y), **options)
    lb.save(post, tmp_path / "without")
    lb.save(post, tmp_path / "with", rows=True)
    assert count_found(x, tmp_path / "with") >= x.numel()
    assert count_found(x, tmp_path / "without") == 0
    pickled = pickle.dumps(post)
    if y.is_floating_point():
        assert count_found(y, tmp_path / "without") == 0
        assert not any(value.tobytes() in pickled for value in y.numpy().ravel())

    own = {"own noise": {"likelihood": Laplacian()}, "curve": {"function": line}}.get(name, {})
    for copy in (lb.load(tmp_path / "without", **own), pickle.loads(pickled)):
        close(copy.predictive(2 * x).output_variance, post.predictive(2 * x).output_variance, 1e-7)
        close(copy.gamma, post.gamma)
        assert str(copy) == str(post)


def test_a_dual_form_that_is_saved_in_weight_space_is_tuned_and_updated_alike(monkeypatch):
    monkeypatch.setattr("laplacebnn.curvature.structures.dual.DENSE_NUMEL", 0)
    post = fit(small_model(3, 20, 2, lb.Gaussian([5.0, 20.0]), groups="layer"), plane(12, outputs=2), tune=None)
    copy, more = pickle.loads(pickle.dumps(post)), plane(5, outputs=2, seed=4)
    close(copy.predictive(more[0]).variance, post.predictive(more[0]).variance)
    close(lb.tune(copy).beta, lb.tune(post).beta, 1e-6)
    close(copy.update(more, optimizer=None).covariance(), post.update(more, optimizer=None).covariance())


def test_a_dual_form_that_is_too_large_without_its_rows_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("laplacebnn.curvature.structures.dual.DENSE_NUMEL", 0)
    post = fit(small_model(hidden=200), wave(30), optimizer=None, tune=None)
    lb.save(post, tmp_path / "file", rows=True)
    monkeypatch.setattr("laplacebnn.curvature.structures.dual.LARGEST_ROTATED_BYTES", 10**5)
    for call in (lambda: lb.save(post, tmp_path / "file"), lambda: pickle.dumps(post)):
        with pytest.raises(MemoryError, match="rows=True"):
            call()
    close(lb.load(tmp_path / "file").covariance("2.bias"), post.covariance("2.bias"))


def episode(start, rows, seed):
    x = start + 2 * torch.rand(rows, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return x, (3 * x).sin() + 0.1 * randn(rows, 1, seed=seed)


@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_an_update_without_rows_warns_only_where_it_cannot_be_trusted(tmp_path):
    post = fit(small_model(1, 8), episode(-2, 200, 0))
    copy = pickle.loads(pickle.dumps(post))
    x, _ = more = episode(-2, 3, 1)
    guarded = post.update(more).predictive(x)
    assert ((copy.update(more).predictive(x).mean - guarded.mean).abs() < guarded.epistemic_variance.sqrt()).all()
    with pytest.warns(lb.FitWarning, match="cannot be trusted.*rows=True"):
        copy.update(episode(0, 200, 2))
    lb.save(post, tmp_path / "file", rows=True)
    assert lb.load(tmp_path / "file").update(episode(0, 200, 2)).predictive(x).std.mean() < 0.12


def test_a_workers_result_arrives_with_its_rows(monkeypatch):
    monkeypatch.setattr("laplacebnn.curvature.structures.dual.DENSE_NUMEL", 0)
    monkeypatch.setattr("laplacebnn.curvature.structures.dual.LARGEST_ROTATED_BYTES", 0)
    x, y = wave(20)
    post = fit(small_model(hidden=20), (x, y), optimizer=None, tune=None)
    received = pickle.loads(pickle.dumps(Member(post, []))).posterior
    assert torch.equal(received.predictive(x).std, post.predictive(x).std)
    with pytest.raises(ValueError, match="rows=True"):
        pickle.dumps(received)
