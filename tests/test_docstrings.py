"""Every public name is documented, and the examples in the docstrings run as written."""

import doctest
import inspect

import numpy as np
import pytest
import torch

import laplacebnn as lb
from tests.test_public_api import MEMBERS, RESULTS, exported

PUBLIC = {f"{value.__module__}.{value.__qualname__}": value for value in MEMBERS}
#: The library makes its results, and a warning is never called.
CALLED = [
    name
    for name, value in exported().items()
    if f"{value.__module__}.{value.__name__}" not in RESULTS and not name.endswith("Warning")
]


def examples_of(value):
    found = doctest.DocTestFinder().find(value, globs={"lb": lb, "np": np, "torch": torch})
    return [test for test in found if test.examples]


@pytest.mark.parametrize("name", CALLED)
def test_what_users_call_has_an_example(name):
    assert examples_of(exported()[name])


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if examples_of(value)])
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert not sum(runner.run(test).failed for test in examples_of(PUBLIC[name]))


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    value = PUBLIC[name]
    members = [getattr(value, member) for member in MEMBERS[value]]
    assert all(inspect.getdoc(member) for member in (value, *members))
    called = [member for member in members if inspect.isfunction(member)]
    if name not in RESULTS and not name.endswith("Warning"):
        called.append(value)
    for function in called:
        arguments = set(inspect.signature(function).parameters) - {"self"}
        assert not {argument for argument in arguments if argument not in inspect.getdoc(function)}, function
