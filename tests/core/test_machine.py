"""The machine around the library: its memory, its devices, its logs and its folders."""

import io
import itertools
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from tqdm import std as tqdm_module

import laplacebnn as lb
from laplacebnn.core import memory
from laplacebnn.core.buffers import BlockStore, concatenate
from laplacebnn.core.runtime import progress_bar
from tests.problems import AS_GIVEN, close, small_model, wave

X, Y = wave(200)
V1 = "memory/{}memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"memory.max": 500}, 500),
        ("0::/job/step", {"job/memory.max": 300, "job/step/memory.max": "max", "other/memory.max": 1}, 300),
        ("0::/job/step", {"job/memory.max": 300, "job/step/memory.max": 200}, 200),
        ("5:cpu:/a\n4:memory:/job/step\n0::/", {V1.format("job/"): 700, V1.format(""): 2**63, V1.format("a/"): 1}, 700),
        ("4:cpu,memory:/docker/unseen", {V1.format(""): 900}, 900),
        ("0::/", {"memory.max": "max"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_tightest_cgroup_sets_the_limit(groups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory._cgroup_limit(tmp_path) == expected


@pytest.mark.skipif(sys.platform == "win32", reason="has no cgroups")
def test_a_job_may_take_half_of_a_container(monkeypatch):
    monkeypatch.delenv("LAPLACEBNN_MEMORY_GB", raising=False)
    monkeypatch.setattr(memory, "_cgroup_limit", lambda: 2000)
    assert memory.memory_limit(torch.device("cpu")) == 1000


def test_mps_is_refused_by_name():
    class OnMPS(torch.nn.Parameter):
        device = torch.device("mps")

    network = lb.mlp(2, (), 1)
    network[0].weight = OnMPS(network[0].weight.data)
    for work in (lambda: lb.Model(network), lambda: lb.fit(small_model(), (X, Y), AS_GIVEN).to("mps")):
        with pytest.raises(ValueError, match=r"MPS.*float64.*CPU"):
            work()


@pytest.mark.parametrize("place", ["log", "terminal", "notebook"])
def test_a_bar_is_drawn_seldom_in_a_log(place, monkeypatch):
    class Stream(io.StringIO):
        def isatty(self):
            return place == "terminal"

    now = 0
    monkeypatch.setattr(tqdm_module, "time", lambda: now)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    if place == "notebook":
        monkeypatch.setitem(sys.modules, "ipykernel", object())
    for _ in progress_bar("Working", True, range(150)):
        now += 1
    drawings = stream.getvalue().count("Working")
    assert drawings == 2 if place == "log" else drawings > 100


def test_a_kernel_compiles_where_it_cannot_be_cached():
    from laplacebnn.variational.topics.kernels import compiled

    # numba finds no folder for the cache of a function that has no file.
    assert compiled(eval("lambda value: value + 1"))(2) == 3


def test_a_matrix_prior_of_the_wrong_shape_is_refused_by_name():
    with pytest.raises(ValueError, match=r"topic_word_prior.*\(3, 2\)"):
        lb.variational.LDA(2, topic_word_prior=np.ones((3, 2))).fit(np.ones((4, 3)))


@pytest.mark.parametrize("rows", [0, 200])
def test_concatenate_equals_cat_and_passes_gradients(rows):
    x = X.clone().requires_grad_()
    joined = concatenate(x.split([3, 1, 50, 2, 144]), rows)
    assert torch.equal(joined, X)
    assert torch.equal(torch.autograd.grad(joined, x, 2 * X)[0], 2 * X)


def test_stored_tensors_share_few_blocks_and_keep_their_layout():
    store = BlockStore()
    given = [torch.randn(3, 4, 5).permute(order) for order in itertools.permutations(range(3))] * 100
    kept = [store.copy(tensor) for tensor in given]
    assert all(torch.equal(one, other) and one.stride() == other.stride() for one, other in zip(given, kept))
    assert len({tensor.untyped_storage().data_ptr() for tensor in kept}) < 6


@pytest.mark.parametrize("samples", [None, 7])
@pytest.mark.filterwarnings("ignore:The network is far from linear")
def test_many_batches_predict_and_pickle_as_one_does(samples):
    post = lb.fit(small_model(), (X, Y), AS_GIVEN)
    whole, parts = (post.predictive(x, samples=samples) for x in (X, iter(X.split(40))))
    pickled = pickle.dumps(parts)
    for found in (parts, pickle.loads(pickled)):
        close(found.log_prob(Y), whole.log_prob(Y))
    assert len(pickled) < 3 * len(pickle.dumps(whole))


MILLION = """
import resource, torch, laplacebnn as lb
x = torch.randn(1_000_000, 8, dtype=torch.float64)
y = x[:, :1].sin()
post = lb.fit(lb.Model(lb.mlp(8, 20, 1, seed=0)), (x[:1000], y[:1000]), lb.Laplace(optimizer=None))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
predictive = post.predictive(x)
predictive.std, predictive.interval(), predictive.log_prob(y)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the unit of ru_maxrss is Linux's")
def test_a_million_predictions_take_little_more_memory_than_their_answers():
    run = subprocess.run([sys.executable, "-c", MILLION], capture_output=True, text=True, check=True)
    assert float(run.stdout) < 200
