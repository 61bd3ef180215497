"""Collapsed variational Bayes (CVB) and its zeroth-order form (CVB0), over a corpus in memory."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray
from scipy import sparse

from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import check_memory
from laplacebnn.variational.topics import kernels
from laplacebnn.variational.topics.corpus import balanced_bounds, count_partitions

#: Float32 counts drift as they are updated, so they are recomputed from q every this many sweeps.
RECOUNT_INTERVAL = 25


def _part_of_each(sizes: ndarray, n_parts: int) -> ndarray:
    """Cut the items into `n_parts` runs of about equal total size, and return the index of each item's run."""
    return np.repeat(np.arange(n_parts, dtype=np.uint8), np.diff(balanced_bounds(sizes, n_parts)))


def _schedule_blocks(counts: sparse.csr_array, docs: ndarray) -> tuple[ndarray, list[list[slice]]]:
    """Cut the count matrix into a square grid of blocks, and group the blocks that share no document or word.

    `docs` is the document of each pair. Return a permutation that sorts the pairs by block, and for each group (a
    wrapped diagonal of the grid) the slices of the sorted pairs that are its blocks.
    """
    side = count_partitions(counts)
    grid_row = _part_of_each(np.diff(counts.indptr), side)[docs]
    grid_column = _part_of_each(np.bincount(counts.indices, minlength=counts.shape[1]), side)[counts.indices]
    diagonal = (grid_column + side - grid_row) % side
    block = diagonal * side + grid_row
    bounds = np.cumsum([0, *np.bincount(block, minlength=side**2)])
    slices = [slice(start, end) for start, end in itertools.pairwise(bounds)]
    groups = [slices[first : first + side] for first in range(0, side**2, side)]
    return np.argsort(block, kind="stable"), groups


class Collapsed:
    """The variational distribution q(z) of collapsed VB, with one distribution over the topics for each pair.

    Blocks of pairs that share no document or word are updated in parallel, by `parallel_map`. Each block works on its
    own copy of the topic totals, and the changes are then added up.

    Attributes
    ----------
    pairs : array [pairs, 2]
        The document and the word of each pair.
    counts : array [pairs]
        How often the word occurs in the document.
    q : array [pairs, K]
    """

    def __init__(
        self,
        counts: sparse.csr_array,
        n_topics: int,
        random: np.random.RandomState,
        parallel_map: Callable,
        proportions: ndarray | None = None,
    ) -> None:
        # q and the tables of counts grow with the number of topics, and the index arrays do not.
        needed_bytes = 4 * n_topics * (counts.nnz + 6 * sum(counts.shape)) + 40 * counts.nnz
        what = f"A vector of {n_topics:,} topics for each of {counts.nnz:,} document-word pairs"
        check_memory(needed_bytes, CPU, what, "Pass the corpus in pieces to partial_fit, which does not keep them.")
        docs = np.repeat(np.arange(counts.shape[0], dtype=np.int32), np.diff(counts.indptr))
        order, self._block_groups = _schedule_blocks(counts, docs)
        self.pairs = np.stack([docs[order], counts.indices[order].astype(np.int32)], 1)
        self.counts = counts.data[order]
        # Each pair starts in one random topic. A start near the uniform q would stall for several sweeps.
        self.q = np.zeros((counts.nnz, n_topics), np.float32)
        if proportions is None:
            topics = random.randint(n_topics, size=counts.nnz)
        else:  # drawn from its document's proportions [D, K], whose running sums are laid end to end
            ends = (proportions.cumsum(1).clip(max=1) + np.arange(len(proportions))[:, None]).ravel()
            found = ends.searchsorted(self.pairs[:, 0] + random.uniform(size=counts.nnz))
            topics = (found - n_topics * self.pairs[:, 0].astype(np.int64)).clip(0, n_topics - 1)
        self.q[np.arange(counts.nnz), topics] = 1
        self._doc_lengths = counts.sum(1, dtype=np.float64)
        self._shape = counts.shape
        self._parallel_map = parallel_map
        self._sweeps = 0
        # The counts' means and, for the second-order update, their variances. Each is (by document, by word).
        self._moments: list[tuple[ndarray, ndarray]] = []

    def expected_counts(self, variance: bool = False, dtype: type = np.float64) -> tuple[ndarray, ndarray]:
        """Return the means under q, or the variances, of the topic counts by document [D, K] and by word [V, K]."""
        n_docs, n_words = self._shape
        by_doc = np.zeros((n_docs, self.q.shape[1]))
        by_word = np.zeros((n_words, self.q.shape[1]))

        def add_block(block: slice) -> None:
            kernels.recount(self.pairs[block], self.counts[block], self.q[block], variance, by_doc, by_word)

        for blocks in self._block_groups:
            list(self._parallel_map(add_block, blocks))
        return by_doc.astype(dtype, copy=False), by_word.astype(dtype, copy=False)

    def _update_block(self, totals: ndarray, priors: tuple, block: slice) -> tuple[float, ndarray]:
        """Update one block's q. Return its log probability, and its change to the topic `totals` [moments, K]."""
        new_totals = totals.astype(np.float32)
        moments = [(by_doc, by_word, by_topic) for (by_doc, by_word), by_topic in zip(self._moments, new_totals)]
        variances = moments[1] if len(moments) == 2 else None
        log_prob = kernels.cvb(self.pairs[block], self.counts[block], self.q[block], moments[0], variances, priors)
        return log_prob, new_totals - totals

    def sweep(self, alpha: ndarray, beta: ndarray, second_order: bool) -> float:
        """Update every pair once, by CVB or CVB0. Return the sum over the tokens of ln p(token | all the others).

        `beta` is [V] or [V, K]. The kernels take one prior for each word, so what a topic has beyond the least
        enters as counts that never move.
        """
        beta = beta.reshape(len(beta), -1)
        least = beta.min(1)
        n_moments = 2 if second_order else 1
        if self._sweeps % RECOUNT_INTERVAL == 0 or len(self._moments) != n_moments:
            by_doc, by_word = self.expected_counts(dtype=np.float32)
            by_word += beta - least[:, None]
            self._moments = [(by_doc, by_word)]
            if second_order:
                self._moments.append(self.expected_counts(variance=True, dtype=np.float32))
        self._sweeps += 1
        totals = np.stack([by_doc.sum(0, dtype=np.float64) for by_doc, _ in self._moments])
        totals[0] += beta.sum(0)
        priors = (alpha.astype(np.float32), least.astype(np.float32))
        log_prob = 0.0
        for blocks in self._block_groups:
            log_probs, changes = zip(*self._parallel_map(partial(self._update_block, totals, priors), blocks))
            log_prob += sum(log_probs)
            totals = totals + sum(changes)
        # The kernels leave out the normaliser of each document's topic proportions.
        return log_prob - self._doc_lengths @ np.log(np.maximum(self._doc_lengths - 1, 0) + alpha.sum())
