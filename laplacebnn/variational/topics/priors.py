"""The Dirichlet priors of the topic model: reading and learning them, seed words, and a start that follows them."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray
from scipy import sparse
from scipy.special import digamma

#: A seed word's prior in its topic rises by this share of its count in the corpus, and by at least one token.
SEED_SHARE = 0.5
#: In a document's first topics, one seed token counts this many times as much as all the topics' even shares.
SEED_PULL = 4.0


def read_prior(name: str, given: Any, default: float, shapes: list[tuple[int, ...]]) -> float | ndarray:
    """Return the checked value of the prior option `name`: one number, or an array of one of these shapes."""
    if given is None or (isinstance(given, str) and given == "auto"):
        return default
    allowed = f'"auto", a number from 1e-8 to 1e8, or such numbers in the shape {" or ".join(map(str, shapes))}'
    try:
        prior = np.array(given.toarray() if sparse.issparse(given) else given).astype(float, casting="same_kind")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be {allowed}, but it is {given!r:.200}.") from error
    if prior.shape not in ((), *shapes):
        raise ValueError(f"{name} must be {allowed}, but it has shape {prior.shape}.")
    if not 1e-8 <= prior.min() <= prior.max() <= 1e8:
        raise ValueError(f"{name} must be positive: {allowed}. It has values from {prior.min():g} to {prior.max():g}.")
    return prior if prior.ndim else float(prior)


def seed_counts(seed_words: Any, n_topics: int, counts: sparse.csr_array, names: ndarray | None) -> ndarray | None:
    """Return what the seed words add to the prior [K, V], or None if there are none."""
    if seed_words is None:
        return None
    if not isinstance(seed_words, Mapping):
        raise TypeError("seed_words must be a dict of a topic's number to its words, such as {0: [17, 402]}.")
    column_of = {} if names is None else {name: column for column, name in enumerate(names)}
    totals = counts.sum(0, dtype=np.float64)
    added = np.zeros((n_topics, counts.shape[1]))
    for topic, words in seed_words.items():
        if not isinstance(topic, numbers.Integral) or not 0 <= int(topic) < n_topics:
            raise ValueError(f"seed_words has the topic {topic!r}, but the topics are numbered 0 to {n_topics - 1}.")
        for word in words if isinstance(words, Iterable) and not isinstance(words, str) else [words]:
            is_column = isinstance(word, numbers.Integral) and 0 <= int(word) < counts.shape[1]
            if not is_column and word not in column_of:
                raise ValueError(
                    f"The seed word {word!r} is not in the vocabulary. Give a column from 0 to {counts.shape[1] - 1}, "
                    "or the name of one if X is a data frame."
                )
            column = word if is_column else column_of[word]
            added[topic, column] = max(1.0, SEED_SHARE * totals[column])
    return added if added.any() else None


def first_proportions(counts: sparse.csr_array, beta: ndarray) -> ndarray | None:
    """Return each document's starting share of each topic [D, K], if the prior [V, K] tells the topics apart.

    A few seed words are a small part of the tokens, so from a random start the topics would form without them.
    """
    if beta.shape[1] == 1:
        return None
    preference = beta / beta.sum(1, keepdims=True)
    preference -= preference.min(1, keepdims=True)
    shares = SEED_PULL * (counts @ preference) + 1 / beta.shape[1]
    return shares / shares.sum(1, keepdims=True)


def grown(prior: float | ndarray, places: ndarray, n_words: int) -> float | ndarray:
    """Return a prior over more words, with the old ones at `places`. The new ones take each topic's median."""
    if isinstance(prior, float):
        return prior
    result = np.repeat(np.median(prior, -1, keepdims=True), n_words, -1)
    result[..., places] = prior
    return result


def reestimate_prior(prior: ndarray, counts: ndarray, symmetric: bool) -> ndarray:
    """Update a Dirichlet prior [M] by three steps of Minka's fixed-point iteration, given expected counts [rows, M].

    A small expected count stands for a count that is usually 0 and sometimes 1, and using it as a fraction would
    inflate the prior. So each count is treated as Poisson: its mean given that it is positive enters the update,
    weighted by the probability of being positive.
    """
    rates = np.maximum(counts, 1e-12)
    prob_positive = -np.expm1(-rates)
    mean_if_positive = rates / prob_positive
    row_totals = counts.sum(1)
    for _ in range(3):
        numerator = (prob_positive * (digamma(mean_if_positive + prior) - digamma(prior))).sum(0)
        if symmetric:
            numerator = numerator.mean()
        denominator = (digamma(row_totals + prior.sum()) - digamma(prior.sum())).sum()
        prior = np.clip(prior * numerator / denominator, 1e-4, 1e4)
    return prior
