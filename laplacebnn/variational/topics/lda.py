"""The topic model, as a scikit-learn estimator: what can be asked of it once it is fitted."""

import math
from typing import Any, Self

import numpy as np
from numpy import ndarray
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from laplacebnn.core.errors import check_count
from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.variational.topics import kernels
from laplacebnn.variational.topics.coherence import mean_npmi
from laplacebnn.variational.topics.corpus import csr_arrays
from laplacebnn.variational.topics.learning import TopicLearner

#: The fraction of the tokens that `score` and `perplexity` hold out.
HELD_OUT_FRACTION = 0.2


class LDA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, TopicLearner):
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
        if model.components_.shape != (state["fitted"]["topics"], model.n_features_in_):
            raise ValueError("The saved LDA claims numbers of topics and words that its components do not have.")
        return model

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def _doc_topic_counts(self, counts: sparse.csr_array) -> ndarray:
        """Return each document's expected topic counts plus alpha, [D, K]."""
        with self._thread_pool() as parallel_map:
            return self._fold_in(counts, parallel_map, self.components_.T, by_word=False).by_doc + self._alpha()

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


def _normalise_rows(weights: ndarray) -> ndarray:
    return weights / weights.sum(1, keepdims=True)
