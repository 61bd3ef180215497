import gc
import os
from pathlib import Path

# The workers fill the cores. numpy reads this as it loads, and the processes that tests start inherit it.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import settings

torch.set_num_threads(1)
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Keep the garbage collector from searching the imported libraries again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def data_folder():
    if "LAPLACEBNN_DATA" not in os.environ:
        pytest.skip("LAPLACEBNN_DATA does not name the folder of data sets")
    return Path(os.environ["LAPLACEBNN_DATA"])
