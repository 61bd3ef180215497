"""Topic coherence: how often a topic's words occur in the same documents."""

import numpy as np
from scipy import sparse


def mean_npmi(occurs: sparse.csc_array) -> float:
    """Return the mean over pairs of words of NPMI = ln(p(a, b) / (p(a) p(b))) / -ln p(a, b).

    `occurs` [D, words] is 1 where a document holds a word. A pair scores -1 if no document holds both words, and 1 if
    every document does.
    """
    n_docs, n_words = occurs.shape
    joint = (occurs.T @ occurs).toarray() / n_docs
    first, second = np.triu_indices(n_words, 1)
    p_both = joint[first, second]
    with np.errstate(divide="ignore", invalid="ignore"):
        npmi = np.log(joint[first, first] * joint[second, second]) / np.log(p_both) - 1
    return np.select([p_both == 0, p_both == 1], [-1, 1], npmi).mean()
