"""The compiled inner loops.

They check no bounds. The topics are the contiguous axis of every array, and each loop over them is kept simple so
that it vectorises. The indices are d for a document, v for a word and k for a topic. A `rows` argument is the result
of `csr_arrays`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, ndarray

try:
    import numba
except ImportError as error:
    raise ImportError("LDA needs numba. Install it with: pip install numba") from error


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a kernel on its first call, and keep the code on disk if there is a writable folder for it."""
    options: dict[str, Any] = {"nogil": True, "fastmath": True, "error_model": "numpy"}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:
        return numba.njit(**options)(function)


# A Python float would promote the arithmetic to float64.
ZERO = float32(0)
HALF = float32(0.5)
ONE = float32(1)
#: The floor on a log weight whose largest value is 0. A product of two such weights is still a normal float32.
MIN_LOG_WEIGHT = -35


@compiled
def _scratch(size: int) -> ndarray:
    """Return an empty vector that lies well apart from every other array.

    A loop that writes close to where it reads is not vectorised, and then sums in another order. Without the margins,
    a seeded result would depend on where the arrays happen to lie in memory.
    """
    margin = 64  # four of the widest vector registers
    return np.empty(size + 2 * margin, float32)[margin:-margin]


@compiled
def _exp(x: float32) -> float32:
    """Return exp(x) for x <= 0, to within 1e-5. Unlike `math.exp`, this vectorises.

    It sums the Taylor series of exp(x / 64), and squares the result six times.
    """
    x = max(x, float32(-40)) * float32(1 / 64)
    y = ONE
    for order in (7, 6, 5, 4, 3, 2, 1):
        y = ONE + y * x * float32(1 / order)
    for _ in range(6):
        y *= y
    return y


@compiled
def _digamma(x: float) -> float:
    """Return digamma(x), by the recurrence up to x >= 6 and then the asymptotic series."""
    shift = 0.0
    while x < 6:
        shift = shift - 1 / x
        x = x + 1
    r = 1 / (x * x)
    return shift + math.log(x) - 0.5 / x - r * (1 / 12 - r * (1 / 120 - r / 252))


@compiled
def recount(pairs: ndarray, counts: ndarray, q: ndarray, variance: bool, by_doc: ndarray, by_word: ndarray) -> None:
    """Add each pair's contribution to the means of the topic counts, or to their variances, in place."""
    for pair in range(len(counts)):
        d, v = pairs[pair]
        for k in range(q.shape[1]):
            contribution = counts[pair] * q[pair, k] * (ONE - q[pair, k] if variance else ONE)
            by_doc[d, k] += contribution
            by_word[v, k] += contribution


@compiled
def cvb(pairs: ndarray, counts: ndarray, q: ndarray, means: tuple, variances: Any, priors: tuple) -> float:
    """Update each pair's q and the counts' moments in place, by CVB0 or by CVB. For CVB0, q_k is proportional to

        (n_vk + beta_v) (n_dk + alpha_k) / (n_k + sum(beta)),

    where the expected counts n leave out one token of the pair. `means` holds n_dk, n_vk and n_k + sum(beta), and
    `priors` holds alpha and beta. CVB (Teh, Newman and Welling 2006) multiplies each of the three factors (n + prior)
    by exp(-var(n) / (2 (n + prior)^2)), where `variances` is laid out as `means` is.

    For CVB0, `variances` is None. numba then compiles the kernel without the branches that test it.
    Return the sum of each token's ln p given the others, without its document's normaliser.
    """
    alpha, beta = priors
    by_doc, by_word, by_topic = means
    var_by_doc, var_by_word, var_by_topic = means if variances is None else variances
    # Holds the unnormalised q, and then the change in the means.
    work = _scratch(len(alpha))
    # Holds the log of the correction, and then the change in the variances.
    var_work = _scratch(len(alpha))
    log_prob = 0.0
    for pair in range(len(counts)):
        d = pairs[pair, 0]
        v = pairs[pair, 1]
        count = counts[pair]
        word_prior = beta[v]
        normaliser = ZERO
        for k in range(len(work)):
            old_q = q[pair, k]
            word_count = max(by_word[v, k] - old_q, ZERO)
            doc_count = max(by_doc[d, k] - old_q, ZERO)
            word = word_count + word_prior
            doc = doc_count + alpha[k]
            topic = max(by_topic[k] - old_q, word)
            if variances is not None:
                token_var = old_q * (ONE - old_q)
                # A count's variance is at most its mean. Rounding could break that, which matters beside a tiny prior.
                word_var = min(max(var_by_word[v, k] - token_var, ZERO), word_count)
                doc_var = min(max(var_by_doc[d, k] - token_var, ZERO), doc_count)
                topic_var = min(max(var_by_topic[k] - token_var, ZERO), topic)
                var_work[k] = HALF * (topic_var / (topic * topic) - word_var / (word * word) - doc_var / (doc * doc))
            work[k] = word * doc / topic
            normaliser += work[k]
        log_prob += count * math.log(normaliser)
        if variances is not None:
            max_correction = float32(-1e30)
            for k in range(len(work)):
                max_correction = max(max_correction, var_work[k])
            normaliser = ZERO
            for k in range(len(work)):
                work[k] *= _exp(var_work[k] - max_correction)
                normaliser += work[k]
        scale = ONE / normaliser
        for k in range(len(work)):
            new_q = work[k] * scale
            old_q = q[pair, k]
            work[k] = count * (new_q - old_q)
            if variances is not None:
                var_work[k] = count * (new_q - old_q) * (ONE - new_q - old_q)
            q[pair, k] = new_q
        for k in range(len(work)):
            by_word[v, k] += work[k]
            by_doc[d, k] += work[k]
            by_topic[k] += work[k]
        if variances is not None:
            for k in range(len(work)):
                var_by_word[v, k] += var_work[k]
                var_by_doc[d, k] += var_work[k]
                var_by_topic[k] += var_work[k]
    return log_prob


@compiled
def _collapsed_pass(
    words: ndarray, counts: ndarray, topics: ndarray, alpha: ndarray, q: ndarray, doc_counts: ndarray
) -> None:
    """Update one document's q and its expected counts [K] in place, by CVB0 under fixed `topics` [V, K]."""
    unnormalised = _scratch(len(alpha))
    for pair in range(len(words)):
        v = words[pair]
        count = counts[pair]
        normaliser = ZERO
        for k in range(len(unnormalised)):
            unnormalised[k] = topics[v, k] * (max(doc_counts[k] - q[pair, k], ZERO) + alpha[k])
            normaliser += unnormalised[k]
        scale = ONE / normaliser
        for k in range(len(unnormalised)):
            new_q = unnormalised[k] * scale
            doc_counts[k] += count * (new_q - q[pair, k])
            q[pair, k] = new_q


@compiled
def _mean_field_pass(
    words: ndarray, counts: ndarray, topics: ndarray, weights: ndarray, q: ndarray, doc_counts: ndarray
) -> float:
    """Set one document's q in proportion to `topics` [V, K] times `weights` [K], and recompute its expected counts.

    Return the sum of the tokens' log normalisers.
    """
    doc_counts[:] = 0
    total = 0.0
    for pair in range(len(words)):
        v = words[pair]
        count = counts[pair]
        normaliser = ZERO
        for k in range(len(doc_counts)):
            normaliser += topics[v, k] * weights[k]
        scale = ONE / normaliser
        for k in range(len(doc_counts)):
            q[pair, k] = topics[v, k] * weights[k] * scale
            doc_counts[k] += count * q[pair, k]
        total += count * math.log(normaliser)
    return total


@compiled
def fold_in(
    rows: tuple, topics: ndarray, alpha: ndarray, collapsed: bool, stop: tuple, by_doc: ndarray, by_word: ndarray
) -> float:
    """Write each document's expected counts under fixed `topics` [V, K] to `by_doc`, by CVB0 or by standard VB.

    `stop` is the most passes, and the mean change in a count below which they end. The counts by word are added to
    `by_word`, unless it is empty. For standard VB, return the sum over the documents of
    E ln p(w, z | theta, topics) - E ln q(z) - sum_k n_k E ln theta_k.
    """
    starts, all_words, all_counts = rows
    max_passes, tolerance = stop
    total = 0.0
    # Proportional to exp(E ln theta), with a largest value of 1.
    weights = alpha.copy()
    for d in range(len(starts) - 1):
        words = all_words[starts[d] : starts[d + 1]]
        counts = all_counts[starts[d] : starts[d + 1]]
        doc_counts = by_doc[d]
        q = np.empty((len(words), len(alpha)), float32)
        weights[:] = alpha / alpha.max()
        log_normalisers = _mean_field_pass(words, counts, topics, weights, q, doc_counts)
        for _ in range(max_passes):
            previous = doc_counts.copy()
            if collapsed:
                _collapsed_pass(words, counts, topics, alpha, q, doc_counts)
            else:
                largest = _digamma((doc_counts + alpha).max())
                for k in range(len(alpha)):
                    weights[k] = math.exp(max(_digamma(doc_counts[k] + alpha[k]) - largest, MIN_LOG_WEIGHT))
                log_normalisers = _mean_field_pass(words, counts, topics, weights, q, doc_counts)
            if np.abs(doc_counts - previous).mean() < tolerance:
                break
        total += log_normalisers - (doc_counts * np.log(weights)).sum()
        if len(by_word):
            for pair in range(len(words)):
                for k in range(len(alpha)):
                    by_word[words[pair], k] += counts[pair] * q[pair, k]
    return total


@compiled
def held_out_counts(rows: tuple, fraction: float) -> ndarray:
    """Hold out each token with probability `fraction`, and return the held-out count of each pair.

    A hash of each document seeds its draws, so its split does not depend on the other documents.
    """
    starts, words, counts = rows
    held_out = np.zeros_like(counts)
    for d in range(len(starts) - 1):
        seed = 1
        for pair in range(starts[d], starts[d + 1]):
            seed = (seed * 48271 + 31 * words[pair] + int(counts[pair])) % 2147483647  # Lehmer's constants
        np.random.seed(seed)  # In compiled code this is numba's own generator, not numpy's.
        for pair in range(starts[d], starts[d + 1]):
            held_out[pair] = np.random.binomial(int(counts[pair]), fraction)
    return held_out


@compiled
def log_likelihood(rows: tuple, proportions: ndarray, topics: ndarray) -> float:
    """Return the sum over the tokens of ln sum_k proportions[d, k] topics[v, k]."""
    starts, words, counts = rows
    total = 0.0
    for d in range(len(starts) - 1):
        for pair in range(starts[d], starts[d + 1]):
            total += counts[pair] * math.log((proportions[d] * topics[words[pair]]).sum())
    return total
