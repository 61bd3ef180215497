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

    Document d has topic proportions theta_d, and topic k has word probabilities phi_k, each with a Dirichlet prior.
    A token of the document is word v with probability sum_k theta_dk phi_kv.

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
        A short form of `topic_word_prior`: for some topics' numbers, a list of columns or of their names in a frame.
    max_iter : int, optional
        The most sweeps: by default 500, or for ``learning_method="online"`` 10 passes.
    tol : float
        Stop when a sweep changes the perplexity of `history_` by less than this fraction.
    learning_method : {"batch", "online"}
        "online" makes `fit` pass over the corpus in minibatches, as `partial_fit` does.
    batch_size, learning_decay, learning_offset, total_samples
        For online learning. Minibatch t has the weight (learning_offset + t) ** -learning_decay, and is scaled up to
        `total_samples` documents, by default every document seen so far.
    max_doc_update_iter, mean_change_tol
        The most passes over one document, and the mean change in its topic counts below which they stop.
    n_jobs : int, optional
        The number of threads. It does not change the result.
    verbose : bool
        Show a progress bar once a fit has lasted more than a moment.
    random_state : int or RandomState, optional
        Seeds the topics' random start.

    Attributes
    ----------
    components_ : array [n_components, words]
        Each topic's expected word counts, plus the prior.
    doc_topic_prior_, topic_word_prior_ : float or array
    history_ : array
        The training perplexity at each sweep: of each token given the others, or for "vb" from the ELBO.
    n_iter_, n_batch_iter_ : int
        The number of sweeps or passes, and the number of online minibatches.
    converged_ : bool

    Examples
    --------
    >>> counts = np.array([[5, 4, 0, 0], [6, 3, 0, 0], [0, 0, 4, 5], [0, 0, 2, 6]])
    >>> lda = lb.variational.LDA(2, random_state=0).fit(counts)
    >>> sorted(lda.top_words(["cat", "dog", "bond", "tax"], n=2).tolist())
    [['cat', 'dog'], ['tax', 'bond']]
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
        """Infer each document's topics, with the topics' words held fixed.

        Parameters
        ----------
        X : array, sparse matrix or data frame [documents, words]
            Whole-number counts, as from `CountVectorizer`.
        normalize : bool
            If False, return the expected topic counts plus the prior, n_dk + alpha_k.

        Returns
        -------
        array [documents, n_components]
            The proportions E[theta_dk] = (n_dk + alpha_k) / (n_d + sum(alpha)).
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
        """Return the log probability of a fifth of each document's tokens, given the rest.

        Parameters
        ----------
        X : array, sparse matrix or data frame [documents, words]
            Whole-number counts, as from `CountVectorizer`.
        y : ignored

        Returns
        -------
        float
            The sum over the held-out tokens of ln sum_k theta_dk phi_kv. Higher is better.
        """
        log_prob, _ = self._complete_documents(X, None)
        return log_prob

    def perplexity(self, X: Any, held_out: Any = None) -> float:
        """Return exp(-(mean log probability of a held-out token)), with theta inferred from the other tokens.

        Parameters
        ----------
        X : array, sparse matrix or data frame [documents, words]
            Whole-number counts, as from `CountVectorizer`.
        held_out : like X, optional
            More counts from the same documents. By default, a fifth of the tokens in X are held out.

        Returns
        -------
        float
            Lower is better. Guessing words uniformly scores the size of the vocabulary.
        """
        log_prob, n_tokens = self._complete_documents(X, held_out)
        if not n_tokens:
            raise ValueError("No token is held out, so there is no perplexity. Pass more or longer documents.")
        return math.exp(-log_prob / n_tokens)

    def top_words(self, vocabulary: Any = None, n: int = 10) -> ndarray:
        """Return each topic's most probable words, with the likeliest first.

        Parameters
        ----------
        vocabulary : sequence [words], optional
            The words in column order, as `CountVectorizer.get_feature_names_out()` gives. Without it, the words are
            the columns' names, or else their numbers.
        n : int
            The words for each topic.

        Returns
        -------
        array [n_components, n]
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
        """Return how often each topic's top words occur in the same documents.

        The score is the mean over pairs of words of NPMI = ln(p(a, b) / (p(a) p(b))) / -ln p(a, b), where p is the
        share of the documents that hold the words.

        Parameters
        ----------
        X : array, sparse matrix or data frame [documents, words]
            Whole-number counts, as from `CountVectorizer`.
        n : int
            The top words of each topic, at least 2.

        Returns
        -------
        array [n_components]
            From -1, for words that never meet, to 1, for words that always do.
        """
        check_count("n", n, minimum=2)
        top_columns = self._top_columns(n)
        occurs = (self._validate_counts(X) > 0).astype(np.float64).tocsc()
        return np.array([mean_npmi(occurs[:, columns]) for columns in top_columns])


def _normalise_rows(weights: ndarray) -> ndarray:
    return weights / weights.sum(1, keepdims=True)
