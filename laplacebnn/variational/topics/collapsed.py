"""Sweeps of CVB0 and CVB over a corpus in memory."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy import ndarray
from scipy import sparse

from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import check_memory
from laplacebnn.variational.topics import kernels
from laplacebnn.variational.topics.corpus import even_cuts, grid_side

#: Float32 counts drift as they are updated, so they are summed afresh this often.
RECOUNT = 25


class Collapsed:
    """One q for each (document, word) pair.

    Documents and words are cut into a grid. Blocks that share no row or column run together, each with its own copy
    of the topic totals, which are then merged.
    """

    def __init__(self, counts: sparse.csr_array, topics: int, random: np.random.RandomState, spread: Callable) -> None:
        needed = 4 * topics * (counts.nnz + 6 * sum(counts.shape)) + 40 * counts.nnz
        what = f"A vector of {topics:,} topics for each of {counts.nnz:,} document-word pairs"
        check_memory(needed, CPU, what, "InputBatches the corpus in pieces to partial_fit, which keeps none.")
        side, sizes, self._spread, self._sweeps = grid_side(counts), np.diff(counts.indptr), spread, 0
        uses = np.bincount(counts.indices, minlength=counts.shape[1])
        doc_part, word_part = (
            np.repeat(np.arange(side, dtype=np.uint8), np.diff(even_cuts(s, side))) for s in (sizes, uses)
        )
        docs = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        row = doc_part[docs]
        block = (word_part[counts.indices] + side - row) % side * side + row
        order, ends = np.argsort(block, kind="stable"), np.cumsum([0, *np.bincount(block, minlength=side**2)])
        self._rounds = [
            [slice(*ends[first + i : first + i + 2]) for i in range(side)] for first in range(0, side**2, side)
        ]
        self.pairs, self.counts = np.stack([docs[order], counts.indices[order].astype(np.int32)], 1), counts.data[order]
        self._lengths, self._shape = counts.sum(1, dtype=np.float64), counts.shape
        # One topic for each pair. A start near the uniform q would stall there for several sweeps.
        self.q = np.zeros((counts.nnz, topics), np.float32)
        self.q[np.arange(counts.nnz), random.randint(topics, size=counts.nnz)] = 1
        self._tables: list[list[ndarray]] = []

    def expected_counts(self, variance: bool = False, dtype: type = np.float64) -> list[ndarray]:
        """By document [D, K] and by word [V, K]: the means, or the variances."""
        tables = [np.zeros((size, self.q.shape[1])) for size in self._shape]

        def add(block: slice) -> None:
            kernels.recount(self.pairs[block], self.counts[block], self.q[block], variance, *tables)

        for blocks in self._rounds:
            list(self._spread(add, blocks))
        return [table.astype(dtype, copy=False) for table in tables]

    def _update(self, totals: ndarray, priors: list[ndarray], block: slice) -> tuple[float, ndarray]:
        kernel: Callable[..., float] = kernels.cvb if len(totals) > 1 else kernels.cvb0
        own = totals.astype(np.float32)
        moments = [(*tables, by_topic) for tables, by_topic in zip(self._tables, own)]
        return kernel(self.pairs[block], self.counts[block], self.q[block], *moments, *priors), own - totals

    def sweep(self, alpha: ndarray, beta: ndarray, second_order: bool) -> float:
        """Update every pair. Returns the sum over the tokens of ln p(token | all the others)."""
        if self._sweeps % RECOUNT == 0 or len(self._tables) != 1 + second_order:
            self._tables = [
                self.expected_counts(variance, np.float32) for variance in (False, True)[: 1 + second_order]
            ]
        self._sweeps += 1
        totals = np.stack([by_doc.sum(0, dtype=np.float64) for by_doc, _ in self._tables])
        totals[0] += beta.sum()
        priors, log_prob = [prior.astype(np.float32) for prior in (alpha, beta)], 0.0
        for blocks in self._rounds:
            parts, changes = zip(*self._spread(partial(self._update, totals, priors), blocks))
            log_prob, totals = log_prob + sum(parts), totals + sum(changes)
        return log_prob - self._lengths @ np.log(np.maximum(self._lengths - 1, 0) + alpha.sum())
