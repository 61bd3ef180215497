"""Collapsed variational Bayes for LDA."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.optimize import linear_sum_assignment
from scipy.special import digamma, entr, gammaln, logsumexp
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import laplacebnn as lb
from laplacebnn.variational import LDA
from laplacebnn.variational.topics import kernels
from laplacebnn.variational.topics.collapsed import Collapsed
from laplacebnn.variational.topics.corpus import clean_counts, csr_arrays
from laplacebnn.variational.topics.folding import fold_in, standard_bound

pytestmark = pytest.mark.xdist_group("topics")  # so that one worker alone compiles the kernels
METHODS = ["cvb0", "cvb", "vb"]
TINY = np.array([[2, 1, 0, 0], [0, 1, 1, 1], [1, 0, 0, 3]])
ALPHA, BETA = np.array([0.3, 0.9]), np.array([0.2, 0.5, 0.4, 0.7])


def planted(documents=300, length=60, topics=4, words=60, alpha=0.2, seed=0):
    phi, random = np.random.default_rng(0).dirichlet(np.full(words, 0.1), topics), np.random.default_rng(seed)
    return random.multinomial(length, random.dirichlet(np.full(topics, alpha), documents) @ phi), phi


def fitted(counts, topics=4, **options):
    return LDA(topics, **{"random_state": 0, "doc_topic_prior": 0.2, "topic_word_prior": 0.1, **options}).fit(counts)


def miss(model, phi):
    """The largest total variation between a planted topic and its match."""
    found = model.components_ / model.components_.sum(1, keepdims=True)
    cost = np.abs(found[:, None] - phi).sum(2) / 2
    return cost[linear_sum_assignment(cost)].max()


@given(st.booleans(), st.integers(0, 99))
def test_a_sweep_is_the_equation(second_order, seed):
    state = Collapsed(clean_counts(TINY), 2, np.random.RandomState(0), map)
    state.q[:] = np.random.default_rng(seed).dirichlet([1, 1], len(state.q))
    q, (docs, words) = state.q.astype(float), state.pairs.T
    for pair, (d, v) in enumerate(state.pairs):
        others = (state.counts - (np.arange(len(q)) == pair))[:, None]
        (e_kv, e_dk, e_k), (v_kv, v_dk, v_k) = (
            [table[words == v].sum(0), table[docs == d].sum(0), table.sum(0)]
            for table in (others * q, others * q * (1 - q))
        )
        word, doc, topic = e_kv + BETA[v], e_dk + ALPHA, e_k + BETA.sum()
        power = -v_kv / (2 * word**2) - v_dk / (2 * doc**2) + v_k / (2 * topic**2)
        q[pair] = word * doc / topic * np.exp(second_order * power)
        q[pair] /= q[pair].sum()
    state.sweep(ALPHA, BETA, second_order)
    np.testing.assert_allclose(state.q, q, atol=2e-5)


def log_joint(docs, words, z):
    by_doc, by_word = np.zeros((3, 2)), np.zeros((2, 4))
    np.add.at(by_doc, (docs, z), 1)
    np.add.at(by_word, (z, words), 1)

    def polya(counts, prior):
        return (gammaln(counts + prior) - gammaln(prior)).sum() - (
            gammaln(counts.sum(1) + prior.sum()) - gammaln(prior.sum())
        ).sum()

    return polya(by_doc, ALPHA) + polya(by_word, BETA)


@pytest.mark.slow
def test_the_bounds_are_ordered():
    docs, words = np.nonzero(TINY)
    docs, words = docs.repeat(TINY[docs, words]), words.repeat(TINY[docs, words])
    every = np.array(list(itertools.product([0, 1], repeat=len(docs))))
    joints = np.array([log_joint(docs, words, z) for z in every])

    def collapsed(q):
        return q[np.arange(len(q)), every].prod(1) @ joints + entr(q).sum()

    options = {"doc_topic_prior": ALPHA, "topic_word_prior": BETA, "max_iter": 200, "tol": 0, "mean_change_tol": 0}
    model = fitted(TINY, 2, method="vb", **options)
    gamma, lam = model.transform(TINY, normalize=False), model.components_
    log_theta, log_phi = (digamma(a) - digamma(a.sum(1, keepdims=True)) for a in (gamma, lam))
    logits = log_theta[docs] + log_phi.T[words]
    q = np.exp(logits - logsumexp(logits, 1, keepdims=True))

    def divergence(a, prior, logs):
        return (gammaln(a.sum(1)) - gammaln(prior.sum())).sum() + (
            gammaln(prior) - gammaln(a) + (a - prior) * logs
        ).sum()

    standard = (q * logits + entr(q)).sum() - divergence(gamma, ALPHA, log_theta) - divergence(lam, BETA, log_phi)
    ours = standard_bound(fold_in(clean_counts(TINY), lam.T, ALPHA, False, (100, 0), map), ALPHA, BETA)
    np.testing.assert_allclose([ours, -TINY.sum() * np.log(model.history_[-1])], standard, atol=1e-3)

    state = Collapsed(clean_counts(TINY), 2, np.random.RandomState(0), map)
    for _ in range(100):
        state.sweep(ALPHA, BETA, True)
    assert standard < collapsed(q) < logsumexp(joints)
    assert standard < collapsed(state.q.repeat(state.counts.astype(int), 0)) < logsumexp(joints)


@pytest.mark.parametrize("options", [*({"method": m} for m in METHODS), {"learning_method": "online"}], ids=str)
def test_planted_topics_are_recovered(options):
    counts, phi = planted()
    starts = range(3 if options.get("method") == "vb" else 1)  # standard VB often ends in a poor local optimum
    model = min((fitted(counts, **options, random_state=seed) for seed in starts), key=lambda fit: fit.history_[-1])
    assert miss(model, phi) < 0.07
    np.testing.assert_allclose((model.components_ - 0.1).sum(), counts.sum(), rtol=1e-4)


@pytest.mark.slow
def test_a_stream_of_small_pieces_is_near_the_batch_fit():
    (counts, phi), new = planted(1500), planted(seed=1)[0]
    model = LDA(4, doc_topic_prior=0.2, topic_word_prior=0.1, random_state=0)
    sizes = [len(pickle.dumps(model.partial_fit(piece))) for piece in np.split(counts, 30)]
    assert miss(model, phi) < 0.05 and model.perplexity(new) < 1.02 * fitted(counts).perplexity(new)
    assert max(sizes) < 1.1 * min(sizes)


@pytest.mark.parametrize("alpha", [0.05, 0.6])
def test_priors_are_learned(alpha):
    model = fitted(planted(600, alpha=alpha)[0], doc_topic_prior="auto", topic_word_prior="auto")
    assert np.abs(np.log(model.doc_topic_prior_ / alpha)).max() < np.log(2) and 0.04 < model.topic_word_prior_ < 0.25


def test_perplexity_falls_to_the_planted_number_and_ignores_the_size_of_the_test_set():
    counts, new = planted()[0], planted(seed=1)[0]
    models = [fitted(counts, topics) for topics in (1, 2, 3, 4)]
    assert (np.diff([model.perplexity(new) for model in models]) < 0).all()
    model, held = models[-1], planted(length=5, seed=1)[0]
    assert model.perplexity(np.tile(new, (3, 1))) == pytest.approx(model.perplexity(new))
    assert model.score(new) == pytest.approx(model.score(new[:70]) + model.score(new[70:]))
    probs = model.transform(new) @ (model.components_ / model.components_.sum(1, keepdims=True))
    assert model.perplexity(new, held) == pytest.approx(np.exp(-(held * np.log(probs)).sum() / held.sum()))


@pytest.mark.parametrize("method", METHODS)
def test_empty_documents_and_unseen_words(method):
    counts = np.pad(TINY, ((0, 1), (0, 1)))
    model = fitted(counts, 2, method=method, doc_topic_prior=ALPHA)
    np.testing.assert_allclose(model.transform(counts)[-1], ALPHA / ALPHA.sum())
    assert np.isfinite(model.perplexity(counts, counts[:, ::-1]))


@pytest.mark.parametrize("method", METHODS)
def test_threads_do_not_change_the_result(method):
    counts = planted(900, 80, words=300)[0]
    assert np.count_nonzero(counts) > 20_000
    one, two = (fitted(counts, method=method, n_jobs=jobs, max_iter=6, tol=0) for jobs in (1, 2))
    assert (one.components_ == two.components_).all() and (one.transform(counts) == two.transform(counts)).all()
    np.testing.assert_allclose((one.components_ - 0.1).sum(0), counts.sum(0), rtol=1e-4, atol=1e-9)


def test_the_result_does_not_depend_on_where_the_arrays_lie_in_memory():
    random = np.random.default_rng(0)
    topics = random.random((30, 12), np.float32)
    rows = csr_arrays(clean_counts(np.ones((1, 30))))
    results = set()
    clutter = [None] * 2000
    for place, size in zip(random.integers(len(clutter), size=20_000), random.integers(1, 60, 20_000)):
        alpha = np.full(12, 0.1, np.float32)
        by_doc = np.zeros((1, 12), np.float32)
        clutter[place] = (alpha, by_doc, np.empty(size, np.float32))  # so that the next arrays go elsewhere
        kernels.fold_in(rows, topics, alpha, True, (3, 0.0), by_doc, np.zeros((0, 12)))
        results.add(by_doc.tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("method", METHODS)
def test_many_topics_with_tiny_priors(method):
    counts = planted(30)[0]
    model = fitted(counts, 1000, method=method, doc_topic_prior=1e-4, topic_word_prior=1e-4, max_iter=12, tol=0)
    assert np.isfinite(model.components_).all() and np.isfinite(model.history_).all()
    np.testing.assert_allclose(model.transform(counts).sum(1), 1)


def test_every_spelling_of_a_matrix_gives_the_clean_result():
    starts, words, counts = [0, 3, 6, 9], [0, 1, 0, 3, 2, 1, 3, 2, 0], [1, 1, 1, 1, 1, 1, 3, 0, 1]
    untidy = sparse.csr_matrix((counts, words, starts))
    untidy.indices, untidy.indptr = np.array(words, np.int64), np.array(starts, np.int64)
    clean = fitted(TINY, 2).components_
    for spelling in (
        untidy,
        untidy.tocoo(),
        untidy.tocsc(),
        sparse.lil_array(TINY),
        TINY.tolist(),
        pd.DataFrame(TINY * 1.0),
    ):
        assert (fitted(spelling, 2).components_ == clean).all()
    assert untidy.indices.tolist() == words and untidy.data.tolist() == counts


def out_of_bounds():
    matrix = sparse.csr_array(TINY)
    matrix.indices[0] = 99
    return matrix


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (TfidfTransformer().fit_transform(TINY), "tf-idf"),
        (-TINY, "Negative"),
        (TINY * np.nan, "NaN"),
        (TINY * 1e9, "limit"),
        (TINY[:, :3], "3 features, but LDA is expecting 4"),
        (out_of_bounds(), "malformed"),
    ],
)
def test_bad_counts_are_named_and_change_nothing(counts, message):
    model = fitted(TINY, 2)
    before = model.transform(TINY)
    for call in (model.transform, model.partial_fit, model.score):
        with pytest.raises(ValueError, match=message):
            call(counts)
    assert (model.transform(TINY) == before).all()


def test_a_corpus_too_large_for_memory_points_to_partial_fit(monkeypatch):
    model = fitted(TINY, 2)
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "0.001")
    with pytest.raises(MemoryError, match="partial_fit"):
        model.set_params(n_components=200).fit(planted()[0])
    assert model.transform(TINY).shape == (3, 2)


def test_a_fit_that_is_cut_short_warns():
    with pytest.warns(lb.ConvergenceWarning, match="max_iter"):
        assert len(fitted(planted()[0], max_iter=3).history_) == 3


def test_top_words_and_coherence():
    model = fitted(TINY, 2)
    model.components_ = np.array([[4.0, 3, 1, 1], [4, 1, 3, 1]])
    assert model.top_words(list("abcd"), n=2).tolist() == [["a", "b"], ["a", "c"]]
    np.testing.assert_allclose(model.coherence(TINY, n=2), [np.log((1 / 3) / (4 / 9)) / np.log(3), -1])


def test_a_grid_search_over_a_pipeline_finds_the_topics():
    texts = [" ".join(f"w{v}" for v in np.arange(60).repeat(row)) for row in planted(90)[0]]
    pipeline = make_pipeline(CountVectorizer(), LDA(random_state=0))
    search = GridSearchCV(pipeline, {"lda__n_components": [1, 2, 4]}, cv=3).fit(texts)
    assert search.best_estimator_.get_feature_names_out().tolist() == ["lda0", "lda1", "lda2", "lda3"]


@parametrize_with_checks([LDA(3), LDA(3, method="cvb"), LDA(3, method="vb")])
@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_scikit_learns_checks(estimator, check):
    check(estimator)
