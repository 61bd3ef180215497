import json
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import laplacebnn as lb
from laplacebnn import storage
from tests.problems import AS_GIVEN, close
from tests.storage.results import COUNTS, EVERY_RESULT, FRAME, RESULTS, RESULTS_2, Skip, Waiting, X, Y, answers, made

FORMAT_1 = Path(__file__).parent / "format-1"
FORMAT_2 = Path(__file__).parent / "format-2"
made = cache(made)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.safetensors"


@pytest.mark.parametrize("name", EVERY_RESULT)
def test_a_round_trip_changes_nothing(name, path):
    result, state = made(name), torch.get_rng_state()
    lb.save(result, path)
    loaded = lb.load(str(path), **EVERY_RESULT[name][1])
    assert answers(loaded) == answers(result) and repr(loaded) == repr(result) and type(loaded) is type(result)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", RESULTS)
def test_format_1_opens(name):
    loaded = lb.load(FORMAT_1 / f"{name}.safetensors", **RESULTS[name][1])
    close(answers(loaded), json.loads((FORMAT_1 / "answers.json").read_text())[name], 1e-5)


@pytest.mark.parametrize("name", RESULTS_2)
def test_format_2_opens(name):
    loaded = lb.load(FORMAT_2 / f"{name}.safetensors", **RESULTS_2[name][1])
    close(answers(loaded), json.loads((FORMAT_2 / "answers.json").read_text())[name], 1e-5)


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize("name", ["laplace_full", "laplace_dual", "laplace_low_rank", "laplace_kron_own_code"])
def test_a_loaded_posterior_is_tuned_and_updated_alike(name, path):
    lb.save(made(name), path, rows=True)
    loaded, new = lb.load(path, **RESULTS[name][1]), (X[:8] + 1, Y[:8].abs())
    for step in (lb.tune, lambda post: post.update(new)):
        close(answers(step(loaded)), answers(step(made(name))), 1e-6)


def test_estimators_keep_their_labels_columns_and_learning(path):
    lb.save(made("classifier"), path)
    loaded = lb.load(path)
    assert loaded.predict(FRAME).tolist() == made("classifier").predict(FRAME).tolist()
    assert loaded.relevance_ == made("classifier").relevance_ and loaded.feature_names_in_.tolist() == list(FRAME)
    topics = RESULTS["lda"][0]()
    lb.save(topics, path)
    assert answers(lb.load(path).partial_fit(COUNTS)) == answers(topics.partial_fit(COUNTS))


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = st.sampled_from(["tensor", "class", "dict", 3])


@given(tree=st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(KEYS, inner)))
def test_plain_values_come_back_as_they_were(tree, tmp_path_factory):
    path = tmp_path_factory.mktemp("trees") / "tree"
    storage.write_state(tree, path)
    assert repr(storage.read_state(path, torch.device("cpu"))) == repr(tree)


@pytest.mark.parametrize("failure", [OSError("The disk is full"), KeyboardInterrupt()], ids=repr)
def test_a_failed_save_leaves_the_earlier_file_whole(failure, path, monkeypatch):
    def half_written(tensors, target, metadata):
        Path(target).write_bytes(b"half")
        raise failure

    lb.save(made("svgd"), path)
    before = path.read_bytes()
    monkeypatch.setattr(storage, "save_file", half_written)
    with pytest.raises(type(failure)):
        lb.save(made("hmc"), path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_saving_keeps_a_link_and_the_permissions(path):
    link = path.with_name("link")
    path.touch(0o640)
    link.symlink_to(path)
    lb.save(made("svgd"), link)
    assert (
        link.is_symlink() and path.stat().st_mode & 0o777 == 0o640 and answers(lb.load(path)) == answers(made("svgd"))
    )


def rewritten(path, change):
    with safe_open(path, "pt") as file:
        metadata = change(file.metadata())
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    save_file(tensors, path, metadata | {"crc32": storage._checksum(metadata["tree"], tensors)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(range(9))), "corrupt"),
        (lambda path: torch.save({"a": 1}, path), "not a safetensors file"),
        (lambda path: save_file({"weight": torch.ones(2)}, path), "not one that laplacebnn saved"),
        (lambda path: rewritten(path, lambda meta: meta | {"version": "4"}), "newer.*Upgrade"),
        (
            lambda path: rewritten(path, lambda m: m | {"tree": m["tree"].replace('"Prior"', '"os.system"')}),
            "os.system",
        ),
    ],
)
def test_a_bad_file_is_a_clear_error(spoil, message, path):
    lb.save(made("laplace_full"), path)
    spoil(path)
    with pytest.raises(ValueError, match=message):
        lb.load(path)


@pytest.mark.parametrize(
    ("name", "own", "message"),
    [
        ("laplace_kron_own_code", {}, "a Skip of the same architecture as net="),
        ("laplace_kron_own_code", {"net": Skip()}, "a Waiting as likelihood="),
        ("laplace_kron_own_code", {"net": lb.mlp(2, 2, 1), "likelihood": Waiting()}, "not the network"),
        ("laplace_kron_own_code", {"net": Skip(torch.relu), "likelihood": Waiting()}, "other outputs"),
        ("laplace_full", {"net": lb.mlp(2, 4, 1)}, "not the network"),
        ("laplace_full", {"net": lb.mlp(2, 3, 1, activation="gelu")}, "other outputs"),
        ("laplace_density", {}, "as density="),
        ("laplace_density", {"density": lb.Density(lambda z: -z.square().sum(1), 2)}, "not the lb.Density"),
    ],
)
def test_missing_or_wrong_code_is_a_clear_error(name, own, message):
    with pytest.raises(ValueError, match=message):
        lb.load(FORMAT_1 / f"{name}.safetensors", **own)


def test_the_network_that_is_passed_back_is_not_changed(path):
    net = Skip().bfloat16()
    post = lb.fit(lb.Model(net).restrict("last_layer"), (X, Y), AS_GIVEN)
    lb.save(post, path)
    fresh = Skip().bfloat16()
    before = {name: value.clone() for name, value in fresh.state_dict().items()}
    assert answers(lb.load(path, net=fresh)) == answers(post) and fresh.training
    assert all(torch.equal(before[name], value) for name, value in fresh.state_dict().items())


def test_what_cannot_be_saved_is_refused(path):
    for thing in (np.ones(3), lb.BayesianMLPRegressor()):
        with pytest.raises((TypeError, ValueError), match=r"result of a fit|not fitted"):
            lb.save(thing, path)
    assert not os.listdir(path.parent)
