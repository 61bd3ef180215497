"""Learning the topics: by sweeps over a corpus in memory, or online from minibatches."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from numpy import ndarray
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from laplacebnn.core.arrays import check_no_unit
from laplacebnn.core.errors import ConvergenceWarning, check_choice, check_count, check_positive, warn
from laplacebnn.core.runtime import progress_bar, unchanged_on_failure
from laplacebnn.core.saving.estimator_state import StatefulEstimator
from laplacebnn.data.inputs import check_unmasked
from laplacebnn.variational.topics.collapsed import Collapsed
from laplacebnn.variational.topics.corpus import check_structure, clean_counts
from laplacebnn.variational.topics.folding import FoldInResult, Standard, fold_in
from laplacebnn.variational.topics.priors import first_proportions, grown, read_prior, reestimate_prior, seed_counts

#: The first sweeps of a collapsed fit use CVB0 and a raised alpha that fades. Fewer topics then end up merged.
WARM_UP_SWEEPS = 40
#: Convergence is tested, and priors are learned, every this many sweeps.
CHECK_INTERVAL = 5
#: A fit runs at least this long after the warm-up, since the perplexity can be flat before the topics separate.
MIN_SWEEPS = 20
#: Online learning starts from a batch fit of at most this many documents and sweeps.
INITIAL_DOCUMENTS = 1000
INITIAL_SWEEPS = 30


@dataclass(eq=False, repr=False)
class TopicLearner(StatefulEstimator, BaseEstimator):
    """The options of `LDA`, which describes them, and its two ways to fit."""

    n_components: int = 10
    _: KW_ONLY
    method: str = "cvb0"
    doc_topic_prior: Any = None
    topic_word_prior: Any = None
    seed_words: Any = None
    max_iter: int | None = None
    tol: float = 1e-4
    learning_method: str = "batch"
    batch_size: int = 128
    learning_decay: float = 0.7
    learning_offset: float = 10.0
    total_samples: float | None = None
    max_doc_update_iter: int = 100
    mean_change_tol: float = 1e-3
    n_jobs: int | None = None
    verbose: bool = True
    random_state: Any = None

    saved_attributes: ClassVar[Mapping[str, str]] = {
        "components": "components_",
        "doc_topic_prior": "doc_topic_prior_",
        "topic_word_prior": "topic_word_prior_",
        "history": "history_",
        "sweeps": "n_iter_",
        "minibatches": "n_batch_iter_",
        "converged": "converged_",
        # The number of topics and the kind of method at the fit, which `set_params` does not change.
        "topics": "_topics",
        "collapsed": "_collapsed",
        # The number of documents seen, and the number to which `components_` is scaled.
        "seen": "_seen",
        "weight": "_weight",
    }

    def _check_options(self) -> None:
        check_choice("method", self.method, ("cvb0", "cvb", "vb"))
        check_choice("learning_method", self.learning_method, ("batch", "online"))
        for name in ("n_components", "batch_size", "max_doc_update_iter"):
            check_count(name, getattr(self, name))
        if self.max_iter is not None:
            check_count("max_iter", self.max_iter)
        if self.total_samples is not None:
            check_positive("total_samples", self.total_samples)
        for name in ("tol", "mean_change_tol", "learning_decay", "learning_offset"):
            if not 0 <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a finite number of at least 0, but it is {getattr(self, name)!r}.")

    def _validate_counts(self, X: Any, reset: bool = False) -> sparse.csr_array:
        check_no_unit(X, "X")
        check_unmasked(X, "X")
        check_structure(X)
        return clean_counts(validate_data(self, X, reset=reset, accept_sparse=("csr", "coo")))

    def _alpha(self) -> ndarray:
        return np.full(self._topics, self.doc_topic_prior_)

    def _beta(self) -> ndarray:
        """Return the prior on the topics' words: [V, K], or [V, 1] where all topics share it."""
        prior = np.atleast_2d(self.topic_word_prior_)
        return np.broadcast_to(prior, (len(prior), self.n_features_in_)).T

    @contextmanager
    def _thread_pool(self) -> Iterator[Callable]:
        """Yield a `map` that runs on `n_jobs` threads. The kernels release the GIL."""
        n_threads = effective_n_jobs(self.n_jobs)
        with ThreadPoolExecutor(n_threads) as pool:
            yield pool.map if n_threads > 1 else map

    def _fold_in(self, counts: Any, parallel_map: Callable, topics: ndarray, by_word: bool = True) -> FoldInResult:
        stop = (self.max_doc_update_iter, self.mean_change_tol)
        return fold_in(counts, topics, self._alpha(), self._collapsed, stop, parallel_map, by_word=by_word)

    def _set_components(self, by_word: ndarray) -> None:
        """Set `components_` from the expected counts [V, K]."""
        self.components_ = np.ascontiguousarray((by_word + self._beta()).T)

    @unchanged_on_failure
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the topics from a corpus, and forget any earlier fit.

        Parameters
        ----------
        X : array, sparse matrix or data frame [documents, words]
            Whole-number counts, as from `CountVectorizer`.
        y : ignored

        Returns
        -------
        LDA
            The estimator itself.
        """
        self._check_options()
        counts = self._validate_counts(X, reset=True)
        with self._thread_pool() as parallel_map:
            if self.learning_method == "online":
                self._fit_online(counts, parallel_map)
                return self
            self._fit_batch(counts, self.max_iter or 500, parallel_map)
        if self.tol and not self.converged_:
            warn(
                f"LDA had not converged after {self.n_iter_} sweeps. Raise max_iter, or set tol=0.", ConvergenceWarning
            )
        return self

    def _fit_batch(self, counts: sparse.csr_array, max_sweeps: int, parallel_map: Callable) -> None:
        if not counts.nnz:
            raise ValueError("X has no words: every count is 0.")
        self._topics = int(self.n_components)
        self._collapsed = self.method != "vb"
        default = 1 / self._topics
        self.doc_topic_prior_: Any = read_prior("doc_topic_prior", self.doc_topic_prior, default, [(self._topics,)])
        shapes = [(counts.shape[1],), (self._topics, counts.shape[1])]
        prior = read_prior("topic_word_prior", self.topic_word_prior, default, shapes)
        seeds = seed_counts(self.seed_words, self._topics, counts, getattr(self, "feature_names_in_", None))
        self.topic_word_prior_: Any = prior if seeds is None else prior + seeds
        self._sweep_until_converged(counts, max_sweeps, parallel_map)
        self.n_batch_iter_ = 0
        self._seen = float(counts.shape[0])
        self._weight = self._seen

    def _random_start(self, counts: sparse.csr_array, parallel_map: Callable) -> Collapsed | Standard:
        random = check_random_state(self.random_state)
        proportions = first_proportions(counts, self._beta())
        if self._collapsed:
            return Collapsed(counts, self._topics, random, parallel_map, proportions)
        components = random.gamma(100, 0.01, (self._topics, counts.shape[1]))
        if proportions is not None:
            components += (counts.T @ proportions).T
        return Standard(partial(self._fold_in, counts, parallel_map), components)

    def _sweep_until_converged(self, counts: sparse.csr_array, max_sweeps: int, parallel_map: Callable) -> None:
        state = self._random_start(counts, parallel_map)
        n_tokens = counts.data.sum(dtype=np.float64)
        warm_up = min(WARM_UP_SWEEPS, max_sweeps // 2) if self._collapsed else 0
        # In total, the extra alpha is worth at most half of an average document.
        initial_boost = min(1.0, n_tokens / counts.shape[0] / (2 * self._topics))
        history = []
        self.converged_ = False
        for sweep in progress_bar("LDA", bool(self.verbose), range(1, max_sweeps + 1), unit=" sweeps"):
            boost = initial_boost * max(0, 1 - sweep / (warm_up + 1)) ** 2
            second_order = self.method == "cvb" and sweep > warm_up
            log_prob = state.sweep(self._alpha() + boost, self._beta(), second_order)
            history.append(math.exp(min(-log_prob / n_tokens, 700)))  # the cap keeps the perplexity finite
            if sweep > CHECK_INTERVAL and sweep % CHECK_INTERVAL == 0:
                recent_change = np.ptp(np.log(history[-CHECK_INTERVAL - 1 :]))
                self.converged_ = bool(recent_change < CHECK_INTERVAL * self.tol and sweep >= warm_up + MIN_SWEEPS)
                if isinstance(self.doc_topic_prior, str) or isinstance(self.topic_word_prior, str):
                    self._learn_priors(*state.expected_counts())
            if self.converged_:
                break
        _, by_word = state.expected_counts()
        self._set_components(by_word)
        self.history_ = np.array(history)
        self.n_iter_ = len(history)

    def _learn_priors(self, by_doc: ndarray, by_word: ndarray) -> None:
        """Re-estimate each prior that is "auto" from the expected counts [D, K] and [V, K]."""
        if isinstance(self.doc_topic_prior, str):
            self.doc_topic_prior_ = reestimate_prior(self._alpha(), by_doc, symmetric=False)
        if isinstance(self.topic_word_prior, str):
            # What seed words add stays as it is, and the level that all the words share is learned.
            level = float(np.min(self.topic_word_prior_))
            learned = float(reestimate_prior(np.full(len(by_word), level), by_word.T, symmetric=True)[0])
            self.topic_word_prior_ = self.topic_word_prior_ - level + learned

    def _fit_online(self, counts: sparse.csr_array, parallel_map: Callable) -> None:
        self._start_online(counts, parallel_map)
        self._seen = float(counts.shape[0])
        self.n_iter_ = self.max_iter or 10
        for _ in progress_bar("LDA", bool(self.verbose), range(self.n_iter_), unit=" passes"):
            self._online_pass(counts, parallel_map)

    def _start_online(self, counts: sparse.csr_array, parallel_map: Callable) -> None:
        """Initialise the topics by a short batch fit of evenly spaced documents."""
        stride = math.ceil(counts.shape[0] / INITIAL_DOCUMENTS)
        self._fit_batch(counts[::stride], INITIAL_SWEEPS, parallel_map)
        self._seen = 0.0
        self.converged_ = False

    def _online_pass(self, counts: sparse.csr_array, parallel_map: Callable) -> None:
        """Pass over the documents once in minibatches, by stochastic CVB0 (Foulds et al. 2013) or stochastic VB."""
        corpus_size = self.total_samples or self._seen
        by_word = np.maximum(self.components_.T - self._beta(), 0) * (corpus_size / self._weight)
        self._weight = corpus_size
        for rows in np.array_split(np.arange(counts.shape[0]), math.ceil(counts.shape[0] / self.batch_size)):
            self._set_components(by_word)
            self.n_batch_iter_ += 1
            # A short minibatch takes a smaller step.
            rate = (self.learning_offset + self.n_batch_iter_) ** -self.learning_decay * len(rows) / self.batch_size
            minibatch_by_word = self._fold_in(counts[rows], parallel_map, self.components_.T).by_word
            by_word = (1 - rate) * by_word + rate * corpus_size / len(rows) * minibatch_by_word
        self._set_components(by_word)

    @unchanged_on_failure
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from more documents, which are not kept. Only the first call learns "auto" priors.

        Each minibatch moves the topics' counts n to (1 - rate) n + rate n', where n' is the minibatch's own counts,
        scaled up to the corpus.

        Parameters
        ----------
        X : array, sparse matrix or data frame [documents, words]
            Whole-number counts. The vocabulary may have grown: new words are further columns at the end, or in a data
            frame new names anywhere.
        y : ignored

        Returns
        -------
        LDA
            The estimator itself.
        """
        self._check_options()
        is_first_call = not hasattr(self, "components_")
        counts = self._validate_counts(X, reset=True) if is_first_call else self._with_grown_vocabulary(X)
        with self._thread_pool() as parallel_map:
            if is_first_call:
                self._start_online(counts, parallel_map)
            self._seen += counts.shape[0]
            self._online_pass(counts, parallel_map)
        return self

    def _with_grown_vocabulary(self, X: Any) -> sparse.csr_array:
        """Return the counts in X, after giving the topics any new words that it has."""
        old_size = self.n_features_in_
        old_names = getattr(self, "feature_names_in_", None)
        counts = self._validate_counts(X, reset=True)
        names = getattr(self, "feature_names_in_", None)
        size = counts.shape[1]
        places = np.arange(old_size)
        if old_names is not None and names is not None:
            column_of = {name: column for column, name in enumerate(names)}
            if missing := [name for name in old_names if name not in column_of]:
                raise ValueError(f"The vocabulary shrank: X lacks {missing[:5]}. Give every earlier word a column.")
            places = np.array([column_of[name] for name in old_names])
        elif size < old_size:
            raise ValueError(
                f"X has {size} features, but LDA is expecting {old_size} features as input, or more. The vocabulary "
                f"shrank, to a shape of {counts.shape}. Give every earlier word a column."
            )
        elif old_names is not None and size == old_size:
            self.feature_names_in_ = old_names
        if size > old_size or (places != np.arange(size)).any():
            components = self.components_
            self.topic_word_prior_ = grown(self.topic_word_prior_, places, size)
            self._set_components(np.zeros((size, self._topics)))
            self.components_[:, places] = components
        return counts
