"""Turning the library's own prediction of one row into a graph of plain operations on any number of rows.

An export so has no formulas of its own, and no calibration can be missing from it.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from laplacebnn.core.checks import ignore_vmap_warning
from laplacebnn.core.torch_compat import record_operations
from laplacebnn.data.inputs import Inputs, map_inputs, take_rows, tensors_of
from laplacebnn.shipping.portable import PORTABLE


def _of_tensors(function: Callable[[Inputs], Any], example: Inputs, *tensors: Tensor) -> Any:
    remaining = iter(tensors)
    return function(map_inputs(lambda _: next(remaining), example))


def branches(function: Callable[[Inputs], Tensor], example: Inputs) -> bool:
    """Return whether the function reads a value that depends on its input, as an `if` does."""
    try:
        record_operations(lambda *own: _of_tensors(function, example, *own), tensors_of(example), {}, may_branch=False)
    except RuntimeError:
        return True
    return False


def for_any_rows(function: Callable[[Inputs], Any], example: Inputs) -> fx.GraphModule:
    """Return a module that does to each row what `function` does to a batch of one, and takes x's tensors in turn.

    A branch on the values is fixed at the one that the first row of the `example` takes.
    """
    of_tensors = partial(_of_tensors, function, example)
    row = [tensor.clone() for tensor in tensors_of(take_rows(example, slice(1)))]
    of_tensors(*row)  # fills every cache, which must not be filled from a traced row
    recorded = record_operations(lambda *tensors: of_tensors(*tensors), row, PORTABLE)
    # The constants are passed too, since a buffer that is filled in place may be made from one.
    constants = dict(recorded.named_buffers()) | dict(recorded.named_parameters())
    pure = torch.func.functionalize(partial(torch.func.functional_call, recorded))
    graph = _folded(record_operations(lambda *tensors: pure(constants, tensors), row, PORTABLE))

    def of_rows(*tensors: Tensor) -> list[Tensor]:
        with ignore_vmap_warning():
            results = torch.func.vmap(graph)(*(tensor[:, None] for tensor in tensors))
        return [result[:, 0] for result in results]

    # Not all of vmap's rules take a symbolic size, so two traces show which sizes follow the number of rows.
    two, three = (record_operations(of_rows, [torch.cat([own] * count) for own in row], PORTABLE) for count in (2, 3))
    return _folded(_with_free_rows(two, three))


def _with_free_rows(two: fx.GraphModule, three: fx.GraphModule) -> fx.GraphModule:
    """Return the trace of two rows, changed so that each number that differs on three is linear in the rows."""
    graph = two.graph
    nodes = list(graph.nodes)
    if [node.target for node in nodes] != [node.target for node in three.graph.nodes]:
        raise NotImplementedError("An operation cannot run on many rows at once")
    with graph.inserting_before(next(node for node in nodes if node.op != "placeholder")):
        rows = fx.Proxy(graph.call_function(torch.ops.aten.sym_size.int, (nodes[0], 0)))

    def general(first: Any, second: Any) -> Any:
        if isinstance(first, list | tuple):
            return type(first)(map(general, first, second))
        if type(first) is not int or first == second:
            return first
        slope = second - first
        size = rows if slope == 1 else rows * slope
        return (size if first == 2 * slope else size + (first - 2 * slope)).node

    for node, other in zip(nodes, three.graph.nodes):
        with graph.inserting_before(node):
            node.args = general(node.args, other.args)
    return two


def _folded(module: fx.GraphModule) -> fx.GraphModule:
    """Return the module without what its results do not need, and with all that no input affects as constants."""
    needed = set()
    for node in reversed(module.graph.nodes):
        if node.op in ("output", "placeholder") or node in needed:
            needed |= {node, *node.all_input_nodes}
    interpreter = fx.Interpreter(module)
    constants = interpreter.env
    root = nn.Module()
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            name = f"constant{len(copies)}"
            # Unpickling traces the graph again, and follows a parameter into operators that a buffer would break.
            value = constants[node].detach().clone(memory_format=torch.contiguous_format)
            root.register_parameter(name, nn.Parameter(value, requires_grad=False))
            copies[node] = graph.get_attr(name)
        return copies[node]

    for node in filter(needed.__contains__, module.graph.nodes):
        if node.op not in ("output", "placeholder") and all(own in constants for own in node.all_input_nodes):
            constants[node] = interpreter.run_node(node)
        else:
            copies[node] = graph.node_copy(node, lambda own: _plain(constants, own, copy_of))
            copies[node].meta = {}
    return fx.GraphModule(root, graph)


def _plain(constants: dict[fx.Node, Any], node: fx.Node, copy_of: Callable[[fx.Node], fx.Node]) -> Any:
    """Return a constant that is no tensor as it is, and any other node's copy."""
    return copy_of(node) if isinstance(constants.get(node, torch.empty(0)), Tensor) else constants[node]


def assembled(function: Callable[..., Any], parts: dict[str, nn.Module]) -> fx.GraphModule:
    """Return `function(x, **parts)` as a module of x that needs no code of this library."""

    class Root(nn.Module):
        def forward(self, x: Any) -> Any:
            return function(x, **dict(self.named_children()))

    root = Root()
    for name, part in parts.items():
        root.add_module(name, part)
    tracer = fx.Tracer()
    # Each part is called as it is, with any control flow that it has.
    tracer.is_leaf_module = lambda *_: True  # type: ignore[method-assign]
    return fx.GraphModule(root, tracer.trace(root), "Predictor").eval().requires_grad_(False)


def as_example(x: Any, example: Inputs) -> Any:
    """Return a traced x in the structure and the floating-point types of the `example`, and a vector as a column."""
    if isinstance(example, Mapping):
        return {key: as_example(x[key], own) for key, own in example.items()}
    if isinstance(example, tuple):
        return tuple(as_example(x[index], own) for index, own in enumerate(example))
    x = x.to(example.dtype) if example.is_floating_point() else x
    return x.reshape(x.size(0), 1) if example.shape[1:] == (1,) else x
