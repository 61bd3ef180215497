"""The topic model, as a scikit-learn estimator."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs
from numpy import ndarray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from laplacebnn.core.errors import ConvergenceWarning, check_choice, check_count, check_positive, warn
from laplacebnn.core.runtime import progress_bar, unchanged_on_failure
from laplacebnn.core.saving.estimator_state import StatefulEstimator
from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.data.inputs import check_unmasked
from laplacebnn.variational.topics import kernels
from laplacebnn.variational.topics.coherence import mean_npmi
from laplacebnn.variational.topics.collapsed import Collapsed
from laplacebnn.variational.topics.corpus import check_structure, clean_counts, csr_arrays
from laplacebnn.variational.topics.folding import FoldInResult, fold_in, reestimate_prior, standard_bound
from laplacebnn.variational.topics.priors import first_proportions, grown, read_prior, seed_counts

DEFAULT_SWEEPS = 500
DEFAULT_ONLINE_PASSES = 10
#: The first sweeps of a collapsed fit use CVB0 and a raised alpha that fades. Fewer topics then end up merged.
WARM_UP_SWEEPS = 40
#: Convergence is tested, and priors are learned, every this many sweeps.
CHECK_INTERVAL = 5
#: A fit runs at least this long after the warm-up, since the perplexity can be flat before the topics separate.
MIN_SWEEPS = 20
#: Online learning starts from a batch fit of at most this many documents and sweeps.
INITIAL_DOCUMENTS = 1000
INITIAL_SWEEPS = 30
#: The fraction of the tokens that `score` and `perplexity` hold out.
HELD_OUT_FRACTION = 0.2
#: Keeps the perplexity finite in float64.
MAX_LOG_PERPLEXITY = 700


class LDA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, StatefulEstimator, BaseEstimator):
    """Latent Dirichlet allocation by collapsed variational Bayes.

    Parameters
    ----------
    n_components : int
        The number of topics.
    method : {"cvb0", "cvb", "vb"}
        The zeroth- or the second-order collapsed update, or standard mean field.
    doc_topic_prior, topic_word_prior : float, vector or "auto", default 1 / n_components
        The Dirichlet priors on a document's topics and on a topic's words. "auto" learns the first with a value for
        each topic, and the second with one value for all the words. The second may also be a matrix
        [n_components, words], which steers each topic towards its own words.
    seed_words : dict, optional
        The short form of that matrix: for some topics' numbers, a list of columns or of a data frame's column names.
    max_iter : int, optional
        The most sweeps: by default 500, or for ``learning_method="online"`` 10 passes.
    tol : float
        Stop when a sweep changes the perplexity of `history_` by less than this fraction.
    learning_method : {"batch", "online"}
        "online" makes `fit` pass over the corpus in minibatches, as `partial_fit` does.
    batch_size, learning_decay, learning_offset, total_samples
        For online learning. Minibatch t has the weight (learning_offset + t) ** -learning_decay, and is scaled up to
        `total_samples` documents, by default all those seen so far.
    max_doc_update_iter, mean_change_tol
        The most passes over one document, and the mean change in its topic counts below which they stop.
    n_jobs : int, optional
        The number of threads. It does not change the result.
    verbose : bool
        Show a progress bar once a fit has lasted more than a moment.

    Attributes
    ----------
    components_ : array [n_components, words]
        Each topic's expected word counts, plus the prior.
    doc_topic_prior_, topic_word_prior_ : float or array
    history_ : array
        The training perplexity at each sweep: of each token given the others, or for "vb" that of the ELBO.
    n_iter_, n_batch_iter_ : int
        The number of sweeps or passes, and the number of online minibatches.
    converged_ : bool
    """

    kind = "LDA"
    seed_words = None  # for pickles that were made without it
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

    def __init__(
        self,
        n_components: int = 10,
        *,
        method: str = "cvb0",
        doc_topic_prior: Any = None,
        topic_word_prior: Any = None,
        seed_words: Any = None,
        max_iter: int | None = None,
        tol: float = 1e-4,
        learning_method: str = "batch",
        batch_size: int = 128,
        learning_decay: float = 0.7,
        learning_offset: float = 10.0,
        total_samples: float | None = None,
        max_doc_update_iter: int = 100,
        mean_change_tol: float = 1e-3,
        n_jobs: int | None = None,
        verbose: bool = True,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.doc_topic_prior = doc_topic_prior
        self.topic_word_prior = topic_word_prior
        self.seed_words = seed_words
        self.max_iter = max_iter
        self.tol = tol
        self.learning_method = learning_method
        self.batch_size = batch_size
        self.learning_decay = learning_decay
        self.learning_offset = learning_offset
        self.total_samples = total_samples
        self.max_doc_update_iter = max_doc_update_iter
        self.mean_change_tol = mean_change_tol
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.positive_only = True
        tags.input_tags.categorical = True
        return tags

    def to_state(self) -> State:
        check_is_fitted(self)
        return super().to_state()

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        model = super().from_state(state, user_code)
        if model.components_.shape != (model._topics, model.n_features_in_):
            raise ValueError("The saved LDA claims numbers of topics and words that its components do not have.")
        return model

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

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

    def _fold_in(self, counts: sparse.csr_array, parallel_map: Callable, by_word: bool = True) -> FoldInResult:
        stop = (self.max_doc_update_iter, self.mean_change_tol)
        return fold_in(counts, self.components_.T, self._alpha(), self._collapsed, stop, parallel_map, by_word=by_word)

    def _set_components(self, by_word: ndarray) -> None:
        """Set `components_` from the expected counts [V, K]."""
        self.components_ = np.ascontiguousarray((by_word + self._beta()).T)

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
        self.converged_ = False
        fit_method = self._fit_collapsed if self._collapsed else self._fit_standard
        history = fit_method(counts, max_sweeps, parallel_map)
        self.history_ = np.array(history)
        self.n_iter_ = len(history)
        self.n_batch_iter_ = 0
        self._seen = float(counts.shape[0])
        self._weight = self._seen

    def _sweep_numbers(self, max_sweeps: int) -> Iterable[int]:
        return progress_bar("LDA", bool(self.verbose), range(1, max_sweeps + 1), unit=" sweeps")

    def _fit_collapsed(self, counts: sparse.csr_array, max_sweeps: int, parallel_map: Callable) -> list[float]:
        """Fit by CVB0 or CVB, and return the perplexity at each sweep."""
        proportions = first_proportions(counts, self._beta())
        state = Collapsed(counts, self._topics, check_random_state(self.random_state), parallel_map, proportions)
        n_tokens = counts.data.sum(dtype=np.float64)
        warm_up = min(WARM_UP_SWEEPS, max_sweeps // 2)
        # In total, the extra alpha is worth at most half of an average document.
        initial_boost = min(1.0, n_tokens / counts.shape[0] / (2 * self._topics))
        history = []
        for sweep in self._sweep_numbers(max_sweeps):
            boost = initial_boost * max(0, 1 - sweep / (warm_up + 1)) ** 2
            second_order = self.method == "cvb" and sweep > warm_up
            log_prob = state.sweep(self._alpha() + boost, self._beta(), second_order)
            history.append(_training_perplexity(log_prob, n_tokens))
            if _is_check_due(sweep):
                self.converged_ = self._has_converged(history, warm_up)
                if isinstance(self.doc_topic_prior, str) or isinstance(self.topic_word_prior, str):
                    self._learn_priors(*state.expected_counts())
            if self.converged_:
                break
        _, by_word = state.expected_counts()
        self._set_components(by_word)
        return history

    def _fit_standard(self, counts: sparse.csr_array, max_sweeps: int, parallel_map: Callable) -> list[float]:
        """Fit by standard mean-field VB, and return the perplexity of the ELBO at each sweep."""
        self.components_ = check_random_state(self.random_state).gamma(100, 0.01, (self._topics, counts.shape[1]))
        if (proportions := first_proportions(counts, self._beta())) is not None:
            self.components_ += (counts.T @ proportions).T
        n_tokens = counts.data.sum(dtype=np.float64)
        history = []
        for sweep in self._sweep_numbers(max_sweeps):
            result = self._fold_in(counts, parallel_map)
            history.append(_training_perplexity(standard_bound(result, self._alpha(), self._beta()), n_tokens))
            if _is_check_due(sweep):
                self.converged_ = self._has_converged(history, warm_up=0)
                self._learn_priors(result.by_doc, result.by_word)
            self._set_components(result.by_word)
            if self.converged_:
                break
        return history

    def _has_converged(self, history: list[float], warm_up: int) -> bool:
        recent_change = np.ptp(np.log(history[-CHECK_INTERVAL - 1 :]))
        return bool(recent_change < CHECK_INTERVAL * self.tol and len(history) >= warm_up + MIN_SWEEPS)

    def _learn_priors(self, by_doc: ndarray, by_word: ndarray) -> None:
        """Re-estimate each prior that is "auto" from the expected counts [D, K] and [V, K]."""
        if isinstance(self.doc_topic_prior, str):
            self.doc_topic_prior_ = reestimate_prior(self._alpha(), by_doc, symmetric=False)
        if isinstance(self.topic_word_prior, str):
            # What seed words add stays as it is, and the level that all the words share is learned.
            level = float(np.min(self.topic_word_prior_))
            learned = float(reestimate_prior(np.full(len(by_word), level), by_word.T, symmetric=True)[0])
            self.topic_word_prior_ = self.topic_word_prior_ - level + learned

    @unchanged_on_failure
    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit to counts [documents, words], sparse or dense."""
        self._check_options()
        counts = self._validate_counts(X, reset=True)
        with self._thread_pool() as parallel_map:
            if self.learning_method == "online":
                self._fit_online(counts, parallel_map)
                return self
            self._fit_batch(counts, self.max_iter or DEFAULT_SWEEPS, parallel_map)
        if self.tol and not self.converged_:
            warn(
                f"LDA had not converged after {self.n_iter_} sweeps. Raise max_iter, or set tol=0.", ConvergenceWarning
            )
        return self

    def _fit_online(self, counts: sparse.csr_array, parallel_map: Callable) -> None:
        self._start_online(counts, parallel_map)
        self._seen = float(counts.shape[0])
        self.n_iter_ = self.max_iter or DEFAULT_ONLINE_PASSES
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
            minibatch_by_word = self._fold_in(counts[rows], parallel_map).by_word
            by_word = (1 - rate) * by_word + rate * corpus_size / len(rows) * minibatch_by_word
        self._set_components(by_word)

    @unchanged_on_failure
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from more documents, which are not kept. Only the first call learns "auto" priors.

        The vocabulary may have grown. New words are further columns at the end, or in a data frame new names anywhere.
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

    def _doc_topic_counts(self, counts: sparse.csr_array) -> ndarray:
        """Return each document's expected topic counts plus alpha, [D, K]."""
        with self._thread_pool() as parallel_map:
            return self._fold_in(counts, parallel_map, by_word=False).by_doc + self._alpha()

    def transform(self, X: Any, *, normalize: bool = True) -> ndarray:
        """Return each document's topic proportions, [documents, n_components].

        With `normalize=False`, return its expected topic counts plus the prior.
        """
        check_is_fitted(self, "components_")
        topic_counts = self._doc_topic_counts(self._validate_counts(X))
        return _normalise_rows(topic_counts) if normalize else topic_counts

    def _complete_documents(self, X: Any, held_out: Any) -> tuple[float, float]:
        """Return the log probability of the held-out tokens given the observed ones, and their number."""
        check_is_fitted(self, "components_")
        observed = self._validate_counts(X)
        if held_out is None:
            held_out = observed.copy()
            held_out.data = kernels.held_out_counts(csr_arrays(observed), HELD_OUT_FRACTION)
            observed = observed - held_out
        else:
            held_out = self._validate_counts(held_out)
        if held_out.shape != observed.shape:
            raise ValueError(
                f"held_out has {held_out.shape[0]} documents, but X has {observed.shape[0]}. Give the same ones."
            )
        proportions = _normalise_rows(self._doc_topic_counts(observed))
        topics = _normalise_rows(self.components_).T.copy()
        return kernels.log_likelihood(csr_arrays(held_out), proportions, topics), held_out.data.sum(dtype=np.float64)

    def score(self, X: Any, y: Any = None) -> float:
        """Return the log probability of a fifth of each document's tokens, given the rest. Higher is better."""
        log_prob, _ = self._complete_documents(X, None)
        return log_prob

    def perplexity(self, X: Any, held_out: Any = None) -> float:
        """Return the perplexity of the counts `held_out`, given the same documents' counts in X. Lower is better.

        By default, a fifth of the tokens in X are held out and predicted from the rest.
        """
        log_prob, n_tokens = self._complete_documents(X, held_out)
        if not n_tokens:
            raise ValueError("No token is held out, so there is no perplexity. Pass more or longer documents.")
        return math.exp(-log_prob / n_tokens)

    def top_words(self, vocabulary: Any = None, n: int = 10) -> ndarray:
        """Return each topic's most probable words, [n_components, n].

        `vocabulary` lists the words in column order, as `CountVectorizer.get_feature_names_out()` does. Without it,
        the words are the columns' names, or else their numbers.
        """
        columns = self._top_columns(n)
        vocabulary = getattr(self, "feature_names_in_", None) if vocabulary is None else np.asarray(vocabulary)
        if vocabulary is None:
            return columns
        if vocabulary.shape != (self.n_features_in_,):
            raise ValueError(f"vocabulary must list the {self.n_features_in_} words in column order.")
        return vocabulary[columns]

    def _top_columns(self, n: int) -> ndarray:
        check_is_fitted(self, "components_")
        check_count("n", n)
        return np.argsort(-self.components_, axis=1, kind="stable")[:, :n]

    def coherence(self, X: Any, n: int = 10) -> ndarray:
        """Return how often each topic's top `n` words occur together in the documents X, [n_components].

        The score is the mean normalised pointwise mutual information (NPMI) over pairs of words, from -1 to 1.
        """
        check_count("n", n, minimum=2)
        top_columns = self._top_columns(n)
        occurs = (self._validate_counts(X) > 0).astype(np.float64).tocsc()
        return np.array([mean_npmi(occurs[:, columns]) for columns in top_columns])


def _is_check_due(sweep: int) -> bool:
    return sweep > CHECK_INTERVAL and sweep % CHECK_INTERVAL == 0


def _training_perplexity(log_prob: float, n_tokens: float) -> float:
    return math.exp(min(-log_prob / n_tokens, MAX_LOG_PERPLEXITY))


def _normalise_rows(weights: ndarray) -> ndarray:
    return weights / weights.sum(1, keepdims=True)
