"""Each row counts once, whatever loader or container it comes in."""

import re
import warnings
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)

import laplacebnn as lb
from laplacebnn.data.dataset import Data
from laplacebnn.data.sampling import as_loader, one_pass
from tests.problems import close, wave

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

X, Y = wave(30)
ROWS = TensorDataset(X, Y)
ALL = list(range(30))
LINE = lb.Model(lb.mlp(2, (), 1, seed=0), lb.Gaussian(4.0))
HELD = lb.Laplace(optimizer=None, tune=None)
POST = lb.fit(LINE, (X, Y), HELD)


def precision(rows):
    design = torch.cat([X[rows], torch.ones_like(Y[rows])], 1)
    return 4 * design.T @ design + torch.eye(3)


def warned(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = work()
    return result, " ".join(str(item.message) for item in caught if item.category is lb.FitWarning)


def sampled(sampler):
    return DataLoader(ROWS, 7, sampler=sampler)


class Stream(IterableDataset):
    def __init__(self, part, shuffle=False):
        self.part = part
        self.shuffle = shuffle

    def __iter__(self):
        rows = self.part(get_worker_info())
        order = torch.randperm(len(rows)).tolist() if self.shuffle else range(len(rows))
        return (ROWS[rows[place]] for place in order)


class Own:
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        return iter(self.draw())


#: A loader, the rows that it stands for, and the warning in a fit and in a prediction.
LOADERS = {
    "plain": (DataLoader(ROWS, 7), ALL, "^$", "^$"),
    "nothing to drop": (DataLoader(ROWS, 10, drop_last=True), ALL, "^$", "^$"),
    "listed": (sampled([4, 2, 9]), [4, 2, 9], "^$", "^$"),
    "shuffled": (DataLoader(ROWS, 7, shuffle=True), ALL, "^$", "shuffle"),
    "subset": (sampled(SubsetRandomSampler([4, 2, 9])), [4, 2, 9], "^$", "shuffle"),
    "one replica": (sampled(DistributedSampler(ROWS, 1, 0)), ALL, "^$", "shuffle"),
    "weighted order": (sampled(WeightedRandomSampler(range(1, 31), 30, False)), ALL, "^$", "shuffle"),
    "drop_last": (DataLoader(ROWS, 7, shuffle=True, drop_last=True), ALL, "drop_last", "drop_last"),
    "weighted": (sampled(WeightedRandomSampler(range(30), 30)), ALL[1:], "Weighted", "Weighted"),
    "replacement": (sampled(RandomSampler(ROWS, True)), ALL, "repeat", "repeat"),
    "fewer": (sampled(RandomSampler(ROWS, num_samples=9)), ALL, "leave out", "leave out"),
    "more": (sampled(RandomSampler(ROWS, num_samples=60)), ALL, "repeat", "repeat"),
    "batch sampler": (
        DataLoader(ROWS, batch_sampler=BatchSampler(RandomSampler(ROWS, True), 7, True)),
        ALL,
        "repeat.*drop_last",
        "repeat.*drop_last",
    ),
    "batches as keys": (DataLoader(ROWS, None, sampler=BatchSampler(ALL, 7, True)), ALL, "drop_last", "drop_last"),
    "two replicas": (
        DataLoader(ROWS, batch_sampler=BatchSampler(DistributedSampler(ROWS, 2, 1, shuffle=False), 7, False)),
        ALL[1::2],
        "Shard",
        "this process's rows",
    ),
    "listed twice": (sampled([1, 1, 2]), [1, 1, 2], "repeats rows", "^$"),
    "stream": (DataLoader(Stream(lambda _: ALL), 7, drop_last=True), ALL, "drop_last", "drop_last"),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_fit_counts_each_row_once(name):
    loader, rows, message, _ = LOADERS[name]
    before = dict(vars(loader))
    post, said = warned(lambda: lb.fit(LINE, loader, HELD))
    close(post.covariance(), precision(rows).inverse())
    assert re.search(message, said) and vars(loader) == before


@pytest.mark.parametrize("name", LOADERS)
def test_a_prediction_lines_up_with_the_dataset(name):
    loader, rows, _, message = LOADERS[name]
    mean, said = warned(lambda: POST.predictive(loader).mean)
    close(mean, X[rows] @ POST.model.weights[:2, None] + POST.model.weights[2])
    assert re.search(message, said)


VAE = lb.variational.VAE(1, likelihood="gaussian", hidden=2, steps=2)
USES = {
    "update": lambda data: POST.update(data, optimizer=None).covariance(),
    "tune": lambda data: lb.tune(POST, validation=data).alpha,
    "compare": lambda data: lb.compare({"a": POST}, data)["a"]["log_likelihood"],
    "joint": lambda data: POST.output_covariance(data[0] if isinstance(data, tuple) else data),
    "fit of a VAE": lambda data: VAE.fit(data).network.centre,
    "encode": lambda data: VAE.fit(X).encode(data),
}


@pytest.mark.parametrize("use", USES)
def test_every_use_of_a_loader_reads_each_row_once(use):
    found, said = warned(lambda: USES[use](LOADERS["batch sampler"][0]))
    close(found, warned(lambda: USES[use]((X, Y)))[0], 1e-5)
    assert "RandomSampler" in said


def test_a_users_sampler_is_judged_by_what_it_draws():
    shuffling = DataLoader(ROWS, batch_sampler=Own(lambda: torch.randperm(30).split(7)))
    close(lb.fit(LINE, shuffling, HELD).covariance(), precision(ALL).inverse())
    with pytest.raises(ValueError, match="Own, shuffles"):
        POST.predictive(shuffling)
    with pytest.raises(ValueError, match="other rows on each pass"):
        lb.fit(LINE, sampled(Own(lambda: torch.randint(30, (30,)))), HELD)


def test_passes_of_unequal_length_are_refused():
    lengths = iter([30, 20])
    data = Data(Own(lambda: [ROWS[: next(lengths)]]))
    assert data.rows == 30
    with pytest.raises(ValueError, match="30 rows on one pass and 20"):
        list(data.batches(8))


@pytest.mark.parametrize("shuffle", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("part", "message"),
    [
        (lambda _: ALL, "workers"),
        (lambda worker: ALL[worker.id :: worker.num_workers], "^$"),
    ],
    ids=["whole", "divided"],
)
def test_workers_read_a_stream_once(part, message, shuffle):
    post, said = warned(lambda: lb.fit(LINE, DataLoader(Stream(part, shuffle), 7, num_workers=2), HELD))
    close(post.covariance(), precision(ALL).inverse())
    assert re.search(message, said)


def test_workers_that_each_own_a_file_are_all_kept():
    loader = DataLoader(Stream(lambda worker: ALL[worker.id :: 2]), 7, num_workers=2)
    assert as_loader(loader) is loader


def test_a_second_pass_does_not_rewind_persistent_workers():
    loader = DataLoader(range(6), 2, num_workers=1, persistent_workers=True)
    outer = one_pass(loader)
    start = list(islice(outer, 1))
    assert torch.cat(list(one_pass(loader))).tolist() == list(range(6))
    assert torch.cat([*start, *outer]).tolist() == list(range(6))


def masked(values):
    array = np.ma.array(np.array(values))
    array[5] = np.ma.masked
    return array


@pytest.mark.parametrize(
    "work",
    [
        lambda: lb.fit(LINE, (masked(X.numpy()), Y)),
        lambda: lb.fit(LINE, (list(masked(X.numpy())), Y)),
        lambda: POST.predictive(masked(X.numpy())),
        lambda: lb.BayesianMLPClassifier().fit(X, masked(["a", "b"] * 15)),
        lambda: lb.variational.LDA().fit(masked(np.ones((9, 3)))),
        lambda: VAE.fit(masked(X.numpy())),
    ],
)
def test_a_masked_entry_is_refused(work):
    with pytest.raises(ValueError, match=r"masked entry .* row 5"):
        work()


def test_a_mask_that_hides_nothing_is_accepted():
    post = lb.fit(LINE, (np.ma.masked_invalid(X.numpy()), np.ma.array(Y.numpy())), HELD)
    close(post.covariance(), precision(ALL).inverse())


@pytest.mark.parametrize("kind", [pa.table, pa.record_batch])
def test_arrow_columns_are_known_by_name(kind):
    table = kind({"dose": X[:, 0].numpy(), "age": X[:, 1].numpy()})
    post = lb.fit(LINE, (table, pa.chunked_array([Y[:, 0].numpy()])), HELD)
    assert post.model.columns == ("dose", "age")
    close(post.predictive(table.slice(3, 4)).variance, POST.predictive(X[3:7]).variance)
    with pytest.raises(ValueError, match="same order"):
        post.predictive(table.select(["age", "dose"]))
