"""Checking a matrix of word counts, converting it for the kernels, and dividing it among threads."""

from typing import Any

import numpy as np
from numpy import ndarray
from scipy import sparse

#: Float32 holds every whole number up to this one exactly.
LARGEST_COUNT = 2**24


def check_structure(given: Any) -> None:
    """Refuse a malformed sparse matrix. scipy's conversions would follow indices that point outside its shape."""
    if sparse.issparse(given) and given.format in ("csr", "csc", "bsr"):
        try:
            given.copy().check_format(full_check=True)
        except ValueError as error:
            raise ValueError(f"X is a malformed sparse matrix: {error}.") from error


def clean_counts(given: Any) -> sparse.csr_array:
    """Check the counts, and return a float32 copy with sorted indices and no duplicate or zero entries."""
    counts = sparse.csr_array(given, dtype=np.float64, copy=True)
    if (counts.data < 0).any():
        raise ValueError("Negative values in data passed to LDA. It needs word counts, as from CountVectorizer.")
    counts.sum_duplicates()
    counts.eliminate_zeros()
    fractions = counts.data[counts.data != counts.data.round()]
    if fractions.size:
        raise ValueError(
            f"X holds {fractions[0]:.4g}, but LDA needs whole-number counts, and not tf-idf weights or frequencies. "
            "Use CountVectorizer."
        )
    if counts.data.max(initial=0) > LARGEST_COUNT:
        raise ValueError(f"X holds a count of {counts.data.max():,.0f}, and the limit is {LARGEST_COUNT:,}.")
    return counts.astype(np.float32)


def csr_arrays(counts: sparse.csr_array) -> tuple[ndarray, ndarray, ndarray]:
    """Return where each document's pairs start [D + 1], and the word and the count of each pair.

    The dtypes are always the same, so that the kernels compile only once.
    """
    return counts.indptr.astype(np.int64), counts.indices.astype(np.int32, copy=False), counts.data


def balanced_bounds(sizes: ndarray, n_parts: int) -> ndarray:
    """Return the bounds [n_parts + 1] that cut the items into consecutive runs of about equal total size."""
    cumulative = np.cumsum(sizes)
    cuts = np.searchsorted(cumulative, cumulative[-1] * np.arange(1, n_parts) / n_parts)
    return np.array([0, *cuts, len(sizes)])


def count_partitions(counts: sparse.csr_array) -> int:
    """Return into how many parts to cut the work. It ignores the number of threads, so the result does too."""
    if counts.nnz < 20_000:
        return 1
    if counts.nnz < 2_000_000:
        return 4
    return 8
