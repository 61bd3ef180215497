"""Graphs as inputs: one object, whose tensors have no common rows, for all the output rows that it gives."""

import copy
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

#: A dict of inputs with this key is a graph.
EDGES = "edge_index"
GRAPH_REMEDY = f'Pass a graph as PyTorch Geometric\'s Data or Batch, or as a dict of inputs with an "{EDGES}".'


def is_geometric(value: Any) -> bool:
    """Return whether `value` is a graph, or a batch of graphs, of PyTorch Geometric."""
    return any(
        kind.__name__ == "BaseData" and kind.__module__.startswith("torch_geometric") for kind in type(value).__mro__
    )


def is_graph(value: Any) -> bool:
    return is_geometric(value) or (isinstance(value, Mapping) and EDGES in value)


def collate(rows: list[Any]) -> Any:
    """Join the rows of a `Dataset` into a batch, as PyTorch Geometric does if they are its graphs."""
    if is_geometric(rows[0]):
        return importlib.import_module("torch_geometric.data").Batch.from_data_list(rows)
    return default_collate(rows)


class Graph(dict[str, Tensor]):
    """The tensors of one graph, or of a batch of graphs, by name.

    Attributes
    ----------
    rows : int
        The output rows that it gives: its nodes, its graphs or anything else. It is 0 until that is known.
    source
        The user's own object, if the network may want that.
    """

    rows = 0
    source: Any = None

    @classmethod
    def of(cls, given: Any, convert: Callable[[Any, str], Tensor]) -> "Graph":
        if isinstance(given, Graph):
            return given
        if not is_geometric(given):
            return cls({name: convert(value, f"x[{name!r}]") for name, value in given.items()})
        if len(given.stores) > 1:
            raise ValueError("A heterogeneous graph is not supported. Convert it with to_homogeneous().")
        graph = cls({name: value for name, value in given.items() if isinstance(value, Tensor) and name != "y"})
        graph.source = given
        return graph

    def with_tensors(self, tensors: Mapping[str, Tensor], rows: int | None = None) -> "Graph":
        graph = Graph(tensors)
        graph.rows = self.rows if rows is None else rows
        graph.source = self.source
        return graph

    def take(self, rows: Any) -> "Graph":
        """Return the graph, if `rows` are all of its rows in order."""
        indices = range(self.rows)[rows] if isinstance(rows, slice) else rows
        if list(map(int, indices)) != list(range(self.rows)):
            raise ValueError("This needs single rows of the inputs, which a graph does not have.")
        return self

    def passed_to(self, module: Any, **keywords: Tensor) -> Any:
        """Call the module: with the tensors that its `forward` names, or with the whole graph as its one argument."""
        arguments = [a for a in inspect.signature(module.forward).parameters.values() if a.kind != a.VAR_KEYWORD]
        lacking = [a.name for a in arguments if a.name not in self and a.default is a.empty]
        if lacking == [argument.name for argument in arguments[:1]]:
            whole = {} if self.source is None else copy.copy(self.source)
            for name, tensor in self.items():
                whole[name] = tensor
            return module(whole, **keywords)
        if lacking not in ([], ["batch"]):  # a single graph has no batch
            raise ValueError(f"The network's forward takes {lacking}, but the graph has only {list(self)}.")
        named = {argument.name: self[argument.name] for argument in arguments if argument.name in self}
        return module(**dict.fromkeys(lacking), **named, **keywords)


def own_targets(graph: Any) -> Any:
    """Return the `y` of a PyTorch Geometric object, unless a mask says that only some of it is to be used."""
    if "train_mask" in graph:
        raise ValueError(
            "The graph has a train_mask, so say which nodes count: pass (graph, lb.Targets(graph.y, weight=mask))."
        )
    return graph.y
