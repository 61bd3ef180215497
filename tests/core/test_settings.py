"""Warnings and torch's global settings are as the user had them, in whatever order threads enter and leave."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import laplacebnn as lb
from laplacebnn.core.devices import full_precision
from laplacebnn.core.errors import collect_warnings, ignore_warning, warn
from laplacebnn.core.settings import torch_threads


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@contextmanager
def first_in_first_out(make_context):
    """Enter a context on two threads, leave it on the first, and yield the second, which leaves it afterwards."""
    contexts = make_context(), make_context()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        first.submit(contexts[0].__enter__).result()
        second.submit(contexts[1].__enter__).result()
        first.submit(contexts[0].__exit__, None, None, None).result()
        try:
            yield second
        finally:
            second.submit(contexts[1].__exit__, None, None, None).result()


@pytest.fixture
def matmul_precision():
    yield torch.get_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def test_full_precision_lasts_until_the_last_thread_leaves(matmul_precision):
    torch.set_float32_matmul_precision("high")
    with first_in_first_out(full_precision):
        assert (matmul_precision(), torch.backends.cudnn.allow_tf32) == ("highest", False)
    assert (matmul_precision(), torch.backends.cudnn.allow_tf32) == ("high", True)


@pytest.mark.parametrize("before", ["highest", "high"])
def test_a_precision_that_the_user_sets_during_a_call_is_kept(matmul_precision, before):
    torch.set_float32_matmul_precision(before)
    with first_in_first_out(full_precision):
        torch.set_float32_matmul_precision("medium")
    assert (matmul_precision(), torch.backends.cuda.matmul.allow_tf32) == ("medium", True)


def test_one_threads_count_reaches_no_other_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with first_in_first_out(lambda: torch_threads(1)) as inside:
            assert inside.submit(torch.get_num_threads).result() == 1
            assert on_new_thread(torch.get_num_threads) == 3
        assert on_new_thread(torch.get_num_threads) == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


def test_warnings_are_collected_only_from_their_own_thread_and_innermost_block():
    with collect_warnings() as outer:
        with collect_warnings() as inner, pytest.warns(lb.FitWarning, match="elsewhere"):
            warn("inner", lb.ConvergenceWarning)
            on_new_thread(warn, "elsewhere")
        warn("outer")
    assert (inner, outer) == ([("inner", lb.ConvergenceWarning)], [("outer", lb.FitWarning)])


def test_ignoring_a_warning_on_threads_leaves_the_users_filters():
    warnings.simplefilter("error")
    before = list(warnings.filters)
    with first_in_first_out(lambda: ignore_warning("A (known)")):
        warnings.warn("A (known) nuisance", stacklevel=1)
        warnings.filterwarnings("ignore", "added meanwhile")
    assert warnings.filters[1:] == before


def test_the_library_never_calls_catch_warnings():
    sources = Path(lb.__file__).parent.rglob("*.py")
    assert not [path.name for path in sources if "catch_warnings(" in path.read_text(encoding="utf-8")]
