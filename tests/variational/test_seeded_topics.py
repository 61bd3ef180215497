"""Topics that are steered by a prior, and that keep their meaning as the vocabulary grows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import laplacebnn as lb

THEMES = 6
WORDS = 20


def planted(documents=150, themes=THEMES, seed=0):
    """Theme k has the words from 20 k to 20 k + 19."""
    random = np.random.default_rng(seed)
    topics = np.kron(np.eye(themes), np.ones(WORDS) / WORDS)
    return np.array([random.multinomial(40, mix @ topics) for mix in random.dirichlet([0.15] * themes, documents)])


def themes_of(lda):
    return lda.components_.reshape(len(lda.components_), -1, WORDS).sum(2).argmax(1).tolist()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "options",
    [{}, {"method": "cvb"}, {"method": "vb"}, {"learning_method": "online"}, {"topic_word_prior": "auto"}],
    ids=str,
)
def test_seeded_topics_take_their_seed_words_themes(options, seed):
    seeds = {0: [4 * WORDS], 1: [WORDS + 3, WORDS + 7], 4: [5]}
    found = themes_of(
        lb.variational.LDA(THEMES, seed_words=seeds, random_state=seed, **options).fit(planted(seed=seed))
    )
    assert [found[0], found[1], found[4]] == [4, 1, 0]


@pytest.mark.parametrize("method", ["cvb0", "vb"])
def test_a_matrix_steers_and_is_the_prior_of_the_components(method, tmp_path):
    counts = planted()
    prior = np.full((THEMES, THEMES * WORDS), 0.05)
    prior[range(THEMES), WORDS * np.arange(THEMES)[::-1]] = 10
    lda = lb.variational.LDA(THEMES, method=method, topic_word_prior=prior, random_state=0).fit(counts)
    assert themes_of(lda) == [5, 4, 3, 2, 1, 0]
    np.testing.assert_allclose((lda.components_ - prior).sum(0), counts.sum(0), rtol=1e-4)
    lb.save(lda, tmp_path / "lda")
    np.testing.assert_array_equal(lb.load(tmp_path / "lda").topic_word_prior_, prior)


def test_a_matrix_reaches_the_fixed_point_of_cvb0():
    counts = np.array([[1, 0, 1], [0, 1, 1]])
    prior = np.array([[2.0, 0.1, 0.5], [0.2, 1.0, 3.0]])
    lda = lb.variational.LDA(2, doc_topic_prior=2.0, topic_word_prior=prior, tol=0, max_iter=200).fit(counts)
    docs, words = counts.nonzero()
    q = np.full((4, 2), 0.5)
    for token in list(range(4)) * 200:
        q[token] = 0
        by_word = prior[:, words[token]] + q[words == words[token]].sum(0)
        weights = by_word * (2 + q[docs == docs[token]].sum(0)) / (prior.sum(1) + q.sum(0))
        q[token] = weights / weights.sum()
    np.testing.assert_allclose(lda.components_, prior + q.T @ np.eye(3)[words], atol=1e-4)


@pytest.mark.parametrize("has_names", [False, True])
def test_the_vocabulary_can_grow(has_names):
    counts = planted(400, themes=3)
    names = np.array([f"w{column}" for column in range(3 * WORDS)])
    is_old = np.arange(3 * WORDS) % WORDS < 15
    order = np.arange(3 * WORDS) if has_names else np.argsort(~is_old, kind="stable")

    def table(rows, columns):
        return pd.DataFrame(counts[rows][:, columns], columns=names[columns]) if has_names else counts[rows][:, columns]

    seeds = {0: ["w40"] if has_names else [30], 1: ["w0"] if has_names else [0]}
    lda = lb.variational.LDA(3, seed_words=seeds, random_state=0).partial_fit(table(slice(200), is_old.nonzero()[0]))
    lda = pickle.loads(pickle.dumps(lda))
    for _ in range(3):
        lda.partial_fit(table(slice(200, None), order))
    by_word = lda.components_[:, order.argsort()].argmax(0)
    assert by_word.tolist() == [1] * WORDS + [2] * WORDS + [0] * WORDS

    before = lda.components_.copy()
    with pytest.raises(ValueError, match="shrank: X lacks \\['w15'" if has_names else r"shape of \(200, 45\)"):
        lda.partial_fit(table(slice(200), is_old.nonzero()[0]))
    assert lda.n_features_in_ == 3 * WORDS and np.array_equal(lda.components_, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed_words": {0: [120]}}, "seed word 120"),
        ({"seed_words": {0: ["comet"]}}, "seed word 'comet'"),
        ({"seed_words": {6: [1]}}, "topic 6"),
        ({"topic_word_prior": np.ones((120, 6))}, r"\(6, 120\), but it has shape \(120, 6\)"),
    ],
)
def test_bad_seeds_and_priors(options, message):
    with pytest.raises(ValueError, match=message):
        lb.variational.LDA(THEMES, **options).fit(planted(5))
