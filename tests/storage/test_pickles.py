import copy
import importlib
import io
import json
import pickle
import zipfile
from pathlib import Path

import joblib
import pytest
import torch

import laplacebnn as lb
from tests.problems import close
from tests.storage.pickles import PICKLED, answers
from tests.storage.results import COUNTS, FRAME, X, Y

ARCHIVE = zipfile.Path(Path(__file__).with_name("pickles-58ee557.zip"))
PUBLIC_PATHS = (Path(__file__).parents[2] / "docs" / "api.md").read_text().split()


def released(name):
    return pickle.loads((ARCHIVE / f"{name}.pkl").read_bytes())


def library_names(pickled):
    """The library's classes and functions that a pickle names."""
    names = set()

    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recording(io.BytesIO(pickled)).load()
    return {name for name in names if name.startswith("laplacebnn")}


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize("name", PICKLED)
def test_a_released_pickle_opens_and_is_pickled_again_as_a_state(name):
    generator_state = torch.get_rng_state()
    value = released(name)
    assert torch.equal(generator_state, torch.get_rng_state())
    found = answers(value)
    expected = json.loads((ARCHIVE / f"{name}.json").read_text())
    if isinstance(expected, str):
        assert found.replace(", calibrate=True", "") == expected  # the release had no such option
    else:
        close(found, expected, 1e-5)

    pickled = pickle.dumps(value)
    assert answers(pickle.loads(pickled)) == found
    assert library_names(pickled) <= set(PUBLIC_PATHS)


def test_a_fitted_estimator_names_only_its_own_class():
    names = library_names(pickle.dumps(released("regressor_low_rank")))
    assert names == {"laplacebnn.estimators.supervised.BayesianMLPRegressor"}


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
def test_what_a_release_pickled_can_go_on_learning(tmp_path):
    from_file = lb.load(Path(__file__).parent / "format-1" / "laplace_full.safetensors")
    new_rows = (X[:8] + 1, Y[:8])
    close(answers(released("laplace_full").update(new_rows)), answers(from_file.update(new_rows)), 1e-2)
    topics = released("lda_online")
    assert answers(copy.deepcopy(topics).partial_fit(COUNTS)) != answers(topics)

    regressor = released("regressor")
    lb.save(regressor, tmp_path / "file")
    joblib.dump(regressor, tmp_path / "pickle")
    for again in (lb.load(tmp_path / "file"), joblib.load(tmp_path / "pickle", mmap_mode="r")):
        assert again.predict(FRAME).tolist() == regressor.predict(FRAME).tolist()
        assert again.relevance_ == regressor.relevance_
        assert again.get_params() == regressor.get_params()


def test_a_pickle_of_a_later_format_is_refused():
    state = released("svgd").__getstate__() | {"laplacebnn_format": 99}
    with pytest.raises(ValueError, match="newer"):
        released("svgd").__setstate__(state)


@pytest.mark.parametrize("path", ["model.regression.Gaussian", "core.shard.Shard", "storage.files.save"])
def test_the_paths_of_an_earlier_reference_still_import(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"laplacebnn.{module}"), name) is getattr(lb, name)
