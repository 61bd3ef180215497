"""The public names and signatures stay. `python -m tests.test_public_api` pins those that were added."""

import inspect
import re
from pathlib import Path
from pydoc import locate

import laplacebnn as lb

PINNED = Path(__file__).with_name("public_api.txt")
REFERENCE = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
ENTRY = re.compile(r"::: (\S+)\n(?: +options: \{members: \[(.*)\]\})?")
RESULTS = dict(ENTRY.findall(REFERENCE.split("## Results")[1].split("\n## ")[0]))
MEMBERS = {locate(path): re.findall(r"\w+", members) for path, members in ENTRY.findall(REFERENCE)}


def exported():
    names = {f"lb.{name}": getattr(lb, name) for name in (*lb.__all__, "Surrogate") if name != "variational"}
    names |= {f"lb.variational.{name}": getattr(lb.variational, name) for name in (*lb.variational.__all__, "LDA")}
    return names | {f"lb.plots.{name}": getattr(lb.plots, name) for name in lb.plots.__all__}


def signature(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Warning)):
        return ""
    found = inspect.signature(value)
    plain = [given.replace(annotation=given.empty) for given in found.parameters.values() if given.name != "self"]
    return str(found.replace(parameters=plain, return_annotation=found.empty))


def listing():
    results = {locate(path).__name__: locate(path) for path in RESULTS}
    lines = [name + signature(value) * (value not in results.values()) for name, value in exported().items()]
    for name, value in (exported() | results).items():
        lines += [f"{name}.{member}{signature(getattr(value, member))}" for member in MEMBERS[value]]
    return sorted(line for line in lines if not line.startswith("lb.Predictive."))


def test_the_reference_lists_exactly_what_is_exported():
    assert set(MEMBERS) == {*exported().values(), *map(locate, RESULTS)}


def test_the_names_and_signatures_are_those_pinned():
    assert listing() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n")
