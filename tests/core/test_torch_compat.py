import ast
from pathlib import Path

from torch import nn
from torch.distributions import constraints

from laplacebnn.core import torch_compat

COMPAT = Path(torch_compat.__file__)
PACKAGE = COMPAT.parents[1]
TORCH_INTERNALS = {
    "_BatchNorm",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_modules",
    "_parameters",
    "_registry",
    "_reversed_padding_repeated_twice",
    "_sequence_nr",
    "_version",
    "_weight_norm",
    # These lead to the nodes of the autograd graph.
    "BackwardCFunction",
    "grad_fn",
    "next_functions",
}


def internals_used(path):
    """Yield the line and name of each use in a file: as an attribute, an import, or a string for `getattr`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    # A class of ours may give one of these names to an attribute of its own.
    assigned = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if name in assigned:
                continue
            case ast.Attribute(attr=name) | ast.alias(name=name) | ast.Constant(value=name) if name in TORCH_INTERNALS:
                yield node.lineno, name


def test_only_torch_compat_uses_the_internals_of_torch():
    assert list(internals_used(COMPAT))
    others = [path for path in sorted(PACKAGE.rglob("*.py")) if path != COMPAT]
    uses = [f"{path.relative_to(PACKAGE)}:{line} {name}" for path in others for line, name in internals_used(path)]
    assert not uses, f"Move these into core/torch_compat.py: {uses}"


def test_a_hook_is_found_at_any_depth():
    inner = nn.Linear(2, 2)
    net = nn.Sequential(nn.Sequential(inner))
    assert not torch_compat.has_hooks(net)
    for register in (inner.register_forward_hook, inner.register_forward_pre_hook):
        with register(lambda *_: None):
            assert torch_compat.has_hooks(net)


def test_only_some_constraints_have_a_bijection():
    assert torch_compat.has_bijection(constraints.simplex)
    assert not torch_compat.has_bijection(constraints.boolean)
