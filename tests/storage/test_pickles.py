import copy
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

ARCHIVES = {path.stem[-7:]: zipfile.Path(path) for path in sorted(Path(__file__).parent.glob("pickles-*.zip"))}
RELEASED = [
    (key, file.stem) for key, archive in ARCHIVES.items() for file in archive.iterdir() if file.suffix == ".pkl"
]
#: The fixtures that are not results of fits, and so may name the classes of their parts.
PLAIN = ("network_of_a_curve", "wide_network", "reports", "surrogate")
PUBLIC_PATHS = (Path(__file__).parents[2] / "docs" / "api.md").read_text().split()


def released(name, release="58ee557"):
    return pickle.loads((ARCHIVES[release] / f"{name}.pkl").read_bytes())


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
@pytest.mark.parametrize(("release", "name"), RELEASED)
def test_a_released_pickle_opens_and_is_pickled_again_as_a_state(release, name):
    generator_state = torch.get_rng_state()
    value = released(name, release)
    assert torch.equal(generator_state, torch.get_rng_state())
    found = answers(value)
    expected = json.loads((ARCHIVES[release] / f"{name}.json").read_text())
    if isinstance(expected, str):
        assert found.replace(", calibrate=True", "") == expected.replace(", calibrate=True", "")  # 58ee557 lacked it
    else:
        close(found, expected, 1e-5)

    pickled = pickle.dumps(value)
    if name.endswith(("_dual", "_wide", "surrogate")):  # the dual form loses its rows, which changes the rounding
        close(answers(pickle.loads(pickled)), found, 1e-10)
    else:
        assert answers(pickle.loads(pickled)) == found
    assert name in PLAIN or library_names(pickled) <= {*PUBLIC_PATHS, "laplacebnn.prediction.stacked.StackedPredictive"}


def test_the_last_release_pickled_every_kind():
    assert {name for release, name in RELEASED if release == "7220559"} == set(PICKLED)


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
