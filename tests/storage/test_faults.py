"""Saves that fail or are killed, and files whose checksum is right but whose tree is wrong."""

import errno
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from sklearn.pipeline import make_pipeline

import laplacebnn as lb
from laplacebnn import storage
from laplacebnn.core.saving.files import replacing
from laplacebnn.variational import FullRank, GaussianProcess, Hierarchical, Planar
from laplacebnn.variational.ratios import unit_whitening
from tests.storage.results import RESULTS, answers

FORMAT_1 = Path(__file__).parent / "format-1"
HUGE = 10**12
posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX's limits, pipes and signals")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.safetensors"


@pytest.fixture(scope="module")
def result():
    return lb.load(FORMAT_1 / "svgd.safetensors")


@posix
def test_a_write_that_the_system_refuses_is_an_os_error(result, path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            lb.save(result, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG and not os.listdir(path.parent)


@posix
def test_a_pipe_or_a_link_to_one_is_not_replaced(result, path):
    os.mkfifo(path)
    (link := path.with_name("link")).symlink_to(path)
    for target in (path, link):
        with pytest.raises(ValueError, match="pipe"):
            lb.save(result, target)
    assert path.is_fifo()
    with pytest.raises(IsADirectoryError):
        lb.save(result, path.parent)


@posix
def test_a_killed_save_leaves_the_earlier_file_whole(result, path):
    path.write_text("earlier")
    if (child := os.fork()) == 0:
        try:
            with replacing(path) as temporary:
                temporary.write_text("half")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    (left,) = path.parent.glob(".*.partial")
    assert path.read_text() == "earlier"
    lb.save(result, path)
    assert answers(lb.load(path)) == answers(result) and set(path.parent.iterdir()) == {path, left}


def test_of_two_saves_at_once_the_last_to_end_wins(result, path):
    with replacing(path) as running:
        running.write_text("whole")
        lb.save(result, path)
    assert path.read_text() == "whole" and os.listdir(path.parent) == [path.name]


def test_a_new_file_has_the_mode_of_any_other(result, path):
    (plain := path.with_name("plain")).touch()
    lb.save(result, path)
    assert path.stat().st_mode == plain.stat().st_mode


def test_a_pipeline_is_told_how_to_be_kept(path):
    with pytest.raises(TypeError, match=r"Pipeline.*joblib.*pipeline\[-1\]"):
        lb.save(make_pipeline(lb.BayesianMLPRegressor()), path)


def load_changed(name, keys, value, path):
    node = state = storage.read_state(FORMAT_1 / f"{name}.safetensors", torch.device("cpu"))
    *parents, last = keys.split(".")
    for key in parents:
        node = node[key]
    assert last in node
    node[last] = value
    storage.write_state(state, path)
    return lb.load(path, **RESULTS[name][1])


@pytest.mark.parametrize(
    ("name", "keys", "value"),
    [
        ("laplace_full", "model", None),
        ("laplace_full", "misfit", 3),
        ("laplace_full", "curvature.matrices", torch.ones(7)),
        ("laplace_full", "report.calibration", 3),
        ("laplace_full", "model.state", {}),
        ("hmc", "draws", [1]),
        ("vae", "options", {"colour": 1}),
        ("regressor", "members", [2]),
    ],
)
def test_a_wrong_entry_is_a_value_error(name, keys, value, path):
    with pytest.raises(ValueError, match=r"not (a )?valid"):
        load_changed(name, keys, value, path)


def test_a_file_of_something_other_than_a_result_is_a_value_error(result, path):
    storage.write_state(result.model.to_state(), path)
    with pytest.raises(ValueError, match="no result"):
        lb.load(path)


@pytest.mark.parametrize(
    ("name", "keys", "value"),
    [
        ("svgd", "model.layers", [[10**6, 10**6, True]]),
        ("vi_planar_on_a_flow", "family", Planar(HUGE)),
        ("vi_planar_on_a_flow", "family", Hierarchical(components=HUGE)),
        ("vi_planar_on_a_flow", "family", Hierarchical(Planar(HUGE))),
        ("vi_planar_on_a_flow", "family", GaussianProcess(HUGE)),
        ("vae", "shape", (HUGE,)),
        ("vae", "options.latent", HUGE),
        ("vae", "options.hidden", (10**6, 10**6)),
        ("vae", "options.posterior", Planar(HUGE)),
        ("likelihood_free", "sizes.size", 10**6),
        ("likelihood_free", "sizes.steps", HUGE),
        ("likelihood_free", "sizes.z_shape", [HUGE]),
        ("lda", "fitted.topics", HUGE),
    ],
)
def test_a_size_that_the_tensors_do_not_bear_out_is_never_built(name, keys, value, path):
    with pytest.raises(ValueError, match="claims"):
        load_changed(name, keys, value, path)


def test_a_huge_example_row_is_never_built(result, path):
    assert answers(load_changed("svgd", "model.example", torch.empty(0, HUGE, 2), path)) == answers(result)


@pytest.mark.parametrize("size", [1, 2, 50])
@pytest.mark.parametrize(
    "family",
    [FullRank(), Planar(300), Hierarchical(latent=900), Hierarchical("radial", components=900), GaussianProcess(200)],
    ids=repr,
)
def test_no_family_is_smaller_than_its_lower_bound(family, size):
    q = family.build(unit_whitening(size), [])
    assert family.least_numel(size) <= sum(tensor.numel() for tensor in q.state_dict().values())
