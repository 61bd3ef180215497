"""LDA on the KOS blog posts beside scikit-learn, gensim and tomotopy.

Name tables as arguments to print only those: `fits`, `race`, `threads`, `scaling`.
"""

import math
from contextlib import suppress
from functools import cache, partial

import numpy as np
from scipy import sparse
from sklearn.decomposition import LatentDirichletAllocation

import laplacebnn as lb
from benchmarks.datasets import data_folder
from benchmarks.measuring import (
    in_fresh_process,
    print_chosen_tables,
    print_header,
    print_row,
    time_in_turn,
    wall_clock,
    with_peak_memory,
)

TOPICS, PRIOR, TARGET = 50, 0.1, 1650
OPTIONS = {"n_components": TOPICS, "doc_topic_prior": PRIOR, "topic_word_prior": PRIOR, "random_state": 0}
#: The most sweeps of each library. gensim's are passes, and it updates its topics twice in each.
VB_SWEEPS = 50
GENSIM_PASSES = 25
GIBBS_SWEEPS = 1000
REPEATS = 2


@cache
def kos():
    """The training counts, and a random tenth of each document's tokens, held out."""
    docs, words, counts = np.loadtxt(data_folder() / "kos" / "docword.kos.txt", skiprows=3, dtype=np.int32).T
    docs, words = np.repeat(docs - 1, counts), np.repeat(words - 1, counts)
    order = np.lexsort((np.random.default_rng(0).random(len(docs)), docs))
    docs, words, lengths = docs[order], words[order], np.bincount(docs)
    held = np.arange(len(docs)) - (np.cumsum(lengths) - lengths)[docs] < np.round(lengths / 10)[docs]
    shape = len(lengths), words.max() + 1
    return [sparse.csr_array((np.ones(part.sum()), (docs[part], words[part])), shape) for part in (~held, held)]


def predicted(proportions, topics):
    """The probability of each held-out (document, word) pair, from unnormalised [D, K] and [K, V]."""
    held = kos()[1].tocoo()
    theta, phi = (a / np.sum(a, 1, keepdims=True, dtype=np.float64) for a in (proportions, topics))
    return np.einsum("nk,nk->n", theta[held.row], phi.T[held.col])


def perplexity(probabilities):
    return math.exp(-np.average(np.log(probabilities), weights=kos()[1].data))


def scored(model):
    return perplexity(predicted(model.transform(kos()[0]), model.components_))


def ours(**options):
    return lb.variational.LDA(**OPTIONS, verbose=False, **options)


def compile_kernels():
    for method in ("cvb", "vb"):
        ours(method=method, max_iter=2, tol=0).fit(kos()[0][:50]).partial_fit(kos()[0][:50]).transform(kos()[0][:50])


class Finished(Exception):
    """Ends a peer's fit straight after an update of its topics."""


def fit_ours(method, sweeps):
    """Fit for exactly so many sweeps, or with None, until the default rule stops."""
    options = {} if sweeps is None else {"max_iter": sweeps, "tol": 0}
    return ours(method=method, **options).fit(kos()[0])


@cache
def sklearn_counts():
    """It computes in the dtype of its input, and our kernels and gensim's are in float32."""
    return kos()[0].astype(np.float32)


def fit_sklearn(updates, stop=lambda model: False):
    """Fit for so many updates, or until `stop`. The perplexity that its `fit` ends with is left out."""

    class Stopping(LatentDirichletAllocation):
        updates = 0

        def _em_step(self, *arguments, **options):
            super()._em_step(*arguments, **options)
            self.updates += 1
            if stop(self) or self.updates == updates:
                raise Finished

    model = Stopping(**OPTIONS, max_iter=updates)
    with suppress(Finished):
        model.fit(sklearn_counts())
    return model


def sklearn_score(model):
    return perplexity(predicted(model.transform(sklearn_counts()), model.components_))


@cache
def gensim_corpus():
    train = kos()[0]
    documents = [list(zip(row.indices.tolist(), row.data.tolist())) for row in sparse.csr_matrix(train)]
    return documents, {word: str(word) for word in range(train.shape[1])}


def fit_gensim(updates, stop=lambda model: False):
    """Fit for so many updates, or until `stop`."""
    from gensim.models import LdaModel

    class Stopping(LdaModel):
        updates = 0

        def do_mstep(self, *arguments, **options):
            super().do_mstep(*arguments, **options)
            self.updates += 1
            if stop(self) or self.updates == updates:
                raise Finished

    documents, words = gensim_corpus()
    model = Stopping(None, TOPICS, words, passes=GENSIM_PASSES, alpha=PRIOR, eta=PRIOR, eval_every=None, random_state=0)
    with suppress(Finished):
        model.update(documents)
    return model


def gensim_score(model):
    state = model.random_state.get_state()
    proportions, _ = model.inference(gensim_corpus()[0])
    model.random_state.set_state(state)  # scoring must not change the rest of the fit
    return perplexity(predicted(proportions, model.get_topics()))


def tomotopy_model():
    import tomotopy

    model = tomotopy.LDAModel(k=TOPICS, alpha=PRIOR, eta=PRIOR, seed=0)
    model.optim_interval = 0  # or it would learn alpha
    for row in sparse.csr_matrix(kos()[0]):
        model.add_doc(np.repeat(row.indices, row.data.astype(int)).astype(str).tolist())
    return model


def fit_tomotopy(sweeps):
    """Yield after reading the documents, which the other libraries are given ready, and after sampling."""
    model = tomotopy_model()
    yield
    model.train(sweeps, workers=1)
    yield


def tomotopy_scores():
    """Yield the sweeps so far, and the perplexity of the last sample and of the chain's second half, averaged."""
    model = tomotopy_model()
    # It reaches the target within the first sweeps, so those are checked one by one, as ours are.
    steps = np.array([*range(1, min(50, GIBBS_SWEEPS + 1)), *range(50, GIBBS_SWEEPS + 1, 10)])
    samples = []
    for step, more in zip(steps.tolist(), np.diff(steps, prepend=0).tolist()):
        model.train(more, workers=1)
        topics = np.full((TOPICS, kos()[0].shape[1]), PRIOR)  # it knows only the words of the training tokens
        columns = [int(word) for word in model.used_vocabs]
        topics[:, columns] = [model.get_topic_word_dist(k, normalize=False) for k in range(TOPICS)]
        samples.append(predicted(np.array([doc.get_topic_dist() for doc in model.docs]), topics))
        recent = samples[np.searchsorted(steps, step / 2, "right") :]
        yield step, perplexity(samples[-1]), perplexity(np.mean(recent, 0))


FITS = {
    "cvb0": partial(fit_ours, "cvb0"),
    "cvb": partial(fit_ours, "cvb"),
    "vb": partial(fit_ours, "vb"),
    "scikit-learn": fit_sklearn,
    "gensim": fit_gensim,
    "tomotopy, last sample": fit_tomotopy,
    "tomotopy, samples averaged": fit_tomotopy,
}


def timed_fits(updates, repeats):
    """Return each named method's model and seconds, for its own number of updates of the topics."""
    sides = {name: lambda counts, name=name: FITS[name](counts[name]) for name in updates}
    timings = time_in_turn(sides, [updates], repeats=repeats, warm_up=dict.fromkeys(updates, 1))
    return {name: (timing.result, timing.stages[-1]) for name, [timing] in timings.items()}


def print_fits():
    updates = {
        "cvb0": None,
        "cvb": None,
        "vb": VB_SWEEPS,
        "scikit-learn": VB_SWEEPS,
        "gensim": 2 * GENSIM_PASSES,
        "tomotopy, last sample": GIBBS_SWEEPS,
    }
    fits = timed_fits(updates, repeats=1)
    fits["tomotopy, samples averaged"] = fits["tomotopy, last sample"]
    results = {name: (fits[name][0].n_iter_, scored(fits[name][0])) for name in ("cvb0", "cvb", "vb")}
    results["scikit-learn"] = VB_SWEEPS, sklearn_score(fits["scikit-learn"][0])
    results["gensim"] = GENSIM_PASSES, gensim_score(fits["gensim"][0])
    *_, (sweeps, last, averaged) = tomotopy_scores()
    results["tomotopy, last sample"] = sweeps, last
    results["tomotopy, samples averaged"] = sweeps, averaged
    print_header("method", "sweeps", "perplexity", "seconds")
    for name, (sweeps, score) in results.items():
        print_row(name, f"{sweeps:,}", f"{score:,.0f}", f"{fits[name][1]:.1f}")


def peer_updates_to_target(fit, score, most):
    model = fit(most, stop=lambda model: score(model) <= TARGET)
    return model.updates if model.updates < most or score(model) <= TARGET else None


def updates_to_target():
    """Return the fewest updates with which each method reaches the target, or None. Nothing here is timed."""
    updates = {}
    for method in ("cvb0", "cvb"):
        enough = (sweeps for sweeps in range(1, VB_SWEEPS + 1) if scored(fit_ours(method, sweeps)) <= TARGET)
        updates[method] = next(enough, None)
    updates["scikit-learn"] = peer_updates_to_target(fit_sklearn, sklearn_score, VB_SWEEPS)
    updates["gensim"] = peer_updates_to_target(fit_gensim, gensim_score, 2 * GENSIM_PASSES)
    for column, name in enumerate(("tomotopy, last sample", "tomotopy, samples averaged")):
        updates[name] = next((sweeps for sweeps, *scores in tomotopy_scores() if scores[column] <= TARGET), None)
    return updates


def print_race():
    """Time the shortest fit of each method that reaches the target."""
    updates = updates_to_target()
    fits = timed_fits({name: count for name, count in updates.items() if count}, REPEATS)
    print_header("method", "updates", f"seconds to {TARGET:,}", "ratio to cvb0")
    for name, count in updates.items():
        if count:
            seconds = fits[name][1]
            print_row(name, count, f"{seconds:.2f}", f"{seconds / fits['cvb0'][1]:.1f}x")
        else:
            print_row(name, "not reached", "", "")


def print_threads(sweeps=100):
    def fit(method, jobs, sweeps):
        return ours(method=method, max_iter=sweeps, tol=0, n_jobs=jobs).fit(kos()[0])

    print_header("method", "seconds, one thread", "two threads", "ratio", "same topics")
    for method in ("cvb0", "cvb"):
        sides = {jobs: partial(fit, method, jobs) for jobs in (1, 2)}
        [one], [two] = time_in_turn(sides, [sweeps], repeats=3, warm_up=2, clock=wall_clock).values()
        same = np.array_equal(one.result.components_, two.result.components_)
        print_row(method, f"{one.seconds:.2f}", f"{two.seconds:.2f}", f"{one.seconds / two.seconds:.2f}x", same)


def batched(counts):
    return ours(max_iter=30, tol=0).fit(counts)


def streamed(counts):
    model = ours()
    for first in range(0, counts.shape[0], 490):
        model.partial_fit(counts[first : first + 490])
    return model


def copies_of_kos(copies):
    return sparse.vstack([kos()[0]] * copies, format="csr")


def peak_memory(fit, copies):
    compile_kernels()
    return with_peak_memory(fit, copies_of_kos(copies))[1]


def print_scaling(sizes=(1, 10)):
    corpora = [copies_of_kos(copies) for copies in sizes]
    timings = time_in_turn({"fit": batched, "partial_fit": streamed}, corpora, repeats=1)
    print_header("documents", "`fit`, seconds", "peak MiB", "`partial_fit`, seconds", "peak MiB", "its perplexity")
    for copies, corpus, whole, pieces in zip(sizes, corpora, *timings.values()):
        print_row(
            f"{corpus.shape[0]:,}",
            f"{whole.seconds:.2f}",
            f"{in_fresh_process(peak_memory, batched, copies):.0f}",
            f"{pieces.seconds:.2f}",
            f"{in_fresh_process(peak_memory, streamed, copies):.0f}",
            f"{scored(pieces.result):,.0f}",
        )


if __name__ == "__main__":
    print_chosen_tables({"fits": print_fits, "race": print_race, "threads": print_threads, "scaling": print_scaling})
