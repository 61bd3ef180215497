"""What a fitted estimator keeps, and the memory that its answers take."""

import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import laplacebnn as lb
from laplacebnn.core.memory import BATCH_NUMEL
from laplacebnn.selection import designs_of, greedy_picks
from tests.problems import close

pytestmark = [pytest.mark.xdist_group("footprint"), pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")]
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(83, 2))
Y = np.sin(2 * X[:, 0]) + 0.2 * RANDOM.normal(size=83)


def committee(kind, y, evidence_weight):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("laplacebnn.estimators.stacking.HIDDEN", 2)
        patch.setattr("laplacebnn.estimators.deep_training.STEPS", (30, 30))
        patch.setattr("laplacebnn.estimators.stacking.stacking_weight", lambda *_: evidence_weight)
        return kind(random_state=0).fit(X, y)


@pytest.fixture(scope="module")
def regressor():
    return committee(lb.BayesianMLPRegressor, Y, 0.5)


@pytest.fixture(scope="module")
def classifier():
    return committee(lb.BayesianMLPClassifier, np.arange(83) % 12, 0.0)


class LargestTensor(TorchDispatchMode):
    numel = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        sizes = [leaf.untyped_storage().nbytes() // 8 for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        self.numel = max([self.numel, *sizes])
        return result


def test_no_training_row_is_kept(regressor, tmp_path):
    assert len(regressor.posteriors_) == 3
    assert all(post.info.replay_rows is None and post.provenance.problem is None for post in regressor.posteriors_)
    lb.save(regressor, tmp_path / "file")
    saved = torch.cat([tensor.flatten().double() for tensor in load_file(tmp_path / "file").values()]).numpy()
    pickled = pickle.dumps(regressor)
    for column in (*X.T, Y):
        standard = (column - column.mean()) / column.std()
        on_grid = np.round(standard * 2**18) / 2**18
        for values in (column, standard, -standard, on_grid, -on_grid):
            # The median is the value of some row.
            assert np.isin(values, saved).sum() <= 1 and sum(value.tobytes() in pickled for value in values) <= 1


def test_members_of_no_weight_are_dropped(classifier, regressor, tmp_path):
    assert classifier.posteriors_ == [] and "networks  8 deep\n" in str(classifier)
    lb.save(classifier, tmp_path / "file")
    for again in (lb.load(tmp_path / "file"), pickle.loads(pickle.dumps(classifier))):
        assert (again.predict_proba(X) == classifier.predict_proba(X)).all() and again.posteriors_ == []
    data = (X, np.arange(83) % 12)
    assert lb.compare({"deep": classifier}, data)["deep"]["log_likelihood"] < 0
    assert lb.plots.calibration(classifier, data).lines
    with pytest.raises(ValueError, match="earned no weight"):
        lb.plots.spectrum(classifier)

    shallow = committee(lb.BayesianMLPRegressor, Y, 1.0)
    assert "deep" not in str(shallow) and len(pickle.dumps(shallow)) < len(pickle.dumps(regressor)) / 4
    # Beyond the training range it is still wider than its networks alone.
    own = max(float(post.predictive(shallow.standardise([[30.0, 0]])).std) for post in shallow.posteriors_)
    assert shallow.predict([[30.0, 0]], return_std=True)[1] > 3 * own * Y.std()


def test_answers_follow_the_batch(regressor, classifier, monkeypatch):
    rows = RANDOM.normal(size=(60, 2))
    whole = regressor.predictive(rows)
    expected = torch.cat([whole.mean, whole.std, *whole.interval(0.8)], 1).T
    probs = classifier.predictive(rows).probs
    monkeypatch.setitem(BATCH_NUMEL, "cpu", 2**11)
    monkeypatch.setattr("laplacebnn.estimators.deep.KEPT_BYTES", 0)
    close(np.array([*regressor.predict(rows, return_std=True), *regressor.predict_interval(rows, 0.8)]), expected)
    close(regressor.predictive(rows).std[:, 0], expected[1])
    close(classifier.predict_proba(rows), probs)
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "3e-6")  # less than the features of all the rows
    close(regressor.predict(rows), expected[0])


def test_draws_and_picks_make_no_large_tensor(regressor, classifier):
    with LargestTensor() as draws:
        regressor.sample_y(X[:1], 4000)
    with LargestTensor() as picks:
        lb.select(classifier, X, 2)
    assert draws.numel <= 4000 * 65 and picks.numel < 83 * 12 * 8 * 65 * 2


@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_the_deep_members_measurements_have_their_mixtures_covariance(name, request):
    model = request.getfixturevalue(name)
    deep = model._stack.other
    x = model.standardise(X[:3])
    count = deep.roots.shape[1]
    hidden, output = next(deep.networks.in_batches(x))
    output = deep.form.summary(output)
    mean = output[..., :count]
    features = torch.einsum("kni,kcij->knjc", hidden, deep.roots)
    within = torch.einsum("knjc,kmjc->nmc", features, features).diag_embed().transpose(1, 2) / 8
    covariance = (within.reshape(3 * count, -1) + mean.flatten(1).T.cov(correction=0)).view(3, count, 3, count)
    if name == "regressor":
        hessians = output[..., 1:].mean(0).pow(-2).diag_embed()
    else:
        p = mean.mean(0).softmax(1)
        hessians = p.diag_embed() - p[:, :, None] * p[:, None]
    curvature = torch.block_diag(*hessians) @ covariance.reshape(3 * count, -1)
    expected = (torch.eye(3 * count) + curvature).logdet() / 2
    close(sum(gain for _, gain in greedy_picks(designs_of(deep, model._features(X[:3]), 3, None), 3)), expected)


def test_what_memory_cannot_hold_is_refused_at_once(classifier, monkeypatch):
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "0.05")
    with LargestTensor() as largest, pytest.raises(MemoryError, match=r"49,035,001 weights.*Lower hidden"):
        lb.BayesianMLPRegressor((7000, 7000), target="real").fit(X, Y)
    assert largest.numel < 10_000
    with pytest.raises(MemoryError, match="Jacobian of 8,300 rows"):
        lb.select(classifier, X.repeat(100, 0), 2)
    with pytest.raises(MemoryError, match="among 332 candidates"):
        lb.select(classifier, X.repeat(4, 0), 2, X)
