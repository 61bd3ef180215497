"""Folding in: inferring documents' topics while the topics stay fixed.

`transform` and stochastic CVB0 use it, and it is the E step of standard VB.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from scipy import sparse
from scipy.special import digamma, gammaln

from laplacebnn.variational.topics import kernels
from laplacebnn.variational.topics.corpus import balanced_bounds, count_partitions, csr_arrays


class FoldInResult(NamedTuple):
    """The expected topic counts by document [D, K] and by word [V, K], and for standard VB the entropy of q(z)."""

    by_doc: ndarray
    by_word: ndarray
    entropy: float


def fold_in(
    counts: sparse.csr_array,
    components: ndarray,
    alpha: ndarray,
    collapsed: bool,
    stop: tuple[int, float],
    parallel_map: Callable,
    *,
    by_word: bool = True,
) -> FoldInResult:
    """Return the expected topic counts of the documents `counts` [D, V], under fixed topics.

    Parameters
    ----------
    components : array [V, K]
        The topics' expected word counts plus their prior.
    collapsed : bool
        Use CVB0 rather than standard VB.
    stop : (int, float)
        The most passes over a document, and the mean change in its counts below which they end.
    by_word : bool
        If False, the counts by word are left empty and the entropy is NaN.
    """
    totals = components.sum(0)
    log_topics = np.log(components / totals) if collapsed else digamma(components) - digamma(totals)
    # Scale each word's largest weight to 1, so that nothing underflows in float32.
    log_topics = np.maximum(log_topics - log_topics.max(1, keepdims=True), kernels.MIN_LOG_WEIGHT)
    topics = np.exp(log_topics, dtype=np.float32, order="C")
    starts, words, word_counts = csr_arrays(counts)
    alpha = alpha.astype(np.float32)
    doc_counts = np.zeros((counts.shape[0], len(alpha)), np.float32)
    stop = (int(stop[0]), float(stop[1]))  # Other types would compile the kernel again.

    def fold_in_part(bounds: tuple[int, int]) -> tuple[float, ndarray]:
        first, end = bounds
        rows = (starts[first : end + 1], words, word_counts)
        part_by_word = np.zeros((len(topics) if by_word else 0, len(alpha)))
        term = kernels.fold_in(rows, topics, alpha, collapsed, stop, doc_counts[first:end], part_by_word)
        return term, part_by_word

    bounds = balanced_bounds(np.diff(starts), count_partitions(counts))
    terms, parts_by_word = zip(*parallel_map(fold_in_part, itertools.pairwise(bounds)))
    total_by_word = sum(parts_by_word[1:], parts_by_word[0])
    entropy = np.nan
    if by_word and not collapsed:
        entropy = sum(terms) - float((total_by_word * log_topics).sum())
    return FoldInResult(np.maximum(doc_counts, 0, dtype=np.float64), total_by_word, entropy)


def _log_dirichlet_ratio(counts: ndarray, prior: ndarray) -> float:
    """Return the sum over the rows of ln B(prior + counts) - ln B(prior), where B is the multivariate beta function."""
    entry_terms = (gammaln(counts + prior) - gammaln(prior)).sum()
    row_terms = (gammaln(counts.sum(1) + prior.sum(-1)) - gammaln(prior.sum(-1))).sum()
    return float(entry_terms - row_terms)


def standard_bound(result: FoldInResult, alpha: ndarray, beta: ndarray) -> float:
    """Return standard VB's ELBO, with q(theta) and q(topics) at their optimum for this q(z)."""
    return _log_dirichlet_ratio(result.by_doc, alpha) + _log_dirichlet_ratio(result.by_word.T, beta.T) + result.entropy


class Standard:
    """The state of standard mean-field VB over a corpus in memory, with the two methods of `Collapsed`.

    `fold` maps the topics [V, K] to the E step's result, and `components` [K, V] are the topics to start from.
    """

    def __init__(self, fold: Callable[[ndarray], FoldInResult], components: ndarray) -> None:
        self._fold = fold
        self._first_topics = components.T
        self._result: Any = None

    def sweep(self, alpha: ndarray, beta: ndarray, second_order: bool) -> float:
        """Take an M step and an E step, and return the ELBO. There is no second order."""
        topics = self._first_topics if self._result is None else np.asfortranarray(self._result.by_word + beta)
        self._result = self._fold(topics)
        return standard_bound(self._result, alpha, beta)

    def expected_counts(self) -> tuple[ndarray, ndarray]:
        """Return the means of the topic counts by document [D, K] and by word [V, K]."""
        return self._result.by_doc, self._result.by_word
