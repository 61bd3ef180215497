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
_WHICH_NODES = "To say which nodes count, pass (graph, lb.Targets(graph.y, weight=mask))."


def is_geometric(value: Any) -> bool:
    """Return whether `value` is a graph, or a batch of graphs, of PyTorch Geometric."""
    return any(
        kind.__name__ == "BaseData" and kind.__module__.startswith("torch_geometric") for kind in type(value).__mro__
    )


def is_graph(value: Any) -> bool:
    return isinstance(value, Graph) or is_geometric(value) or (isinstance(value, Mapping) and EDGES in value)


def count_seeds(graph: Any) -> int | None:
    """Return the number of seed nodes, which come first, if this is a subgraph from a loader like `NeighborLoader`.

    Its other nodes only send messages: their own neighbourhoods are cut short, and they recur in other batches.
    """
    if not is_geometric(graph) or "batch_size" not in graph or not ("input_id" in graph or "n_id" in graph):
        return None
    if isinstance(graph["batch_size"], Tensor) and graph["batch_size"].numel() > 1:
        raise ValueError("This Batch joins sampled subgraphs, each with its own batch_size. Pass them one by one.")
    return int(graph["batch_size"])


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

    def wanted_rows(self, output: Tensor) -> Tensor:
        """Return the network's output, without a sampled subgraph's neighbours unless the targets cover them too."""
        seeds = count_seeds(self.source)
        if seeds is None or self.rows not in (0, seeds) or output.shape[:1] != (self.source.num_nodes,):
            return output
        return output[:seeds]

    def passed_to(self, module: Any, **keywords: Tensor) -> Any:
        """Call the module: with the tensors that its `forward` names, or with the whole graph as its one argument."""
        arguments = [a for a in inspect.signature(module.forward).parameters.values() if a.kind != a.VAR_KEYWORD]
        lacking = [a.name for a in arguments if a.name not in self and a.default is a.empty]
        named = {argument.name: self[argument.name] for argument in arguments if argument.name in self}
        # No network works on the vector of graph indices alone, so a lone `batch` means the whole Batch.
        takes_whole = lacking == [argument.name for argument in arguments[:1]] or (
            not lacking and {*named} <= {"batch"}
        )
        if takes_whole:
            whole = {} if self.source is None else copy.copy(self.source)
            for name, tensor in self.items():
                whole[name] = tensor
            return module(whole, **keywords)
        if lacking not in ([], ["batch"]):  # a single graph has no batch
            raise ValueError(f"The network's forward takes {lacking}, but the graph has only {list(self)}.")
        return module(**dict.fromkeys(lacking), **named, **keywords)


def own_targets(graph: Any) -> Any:
    """Return the `y` of a PyTorch Geometric object, or of its seed nodes, unless it is unclear which part counts."""
    seeds = count_seeds(graph)
    if seeds is None and "input_id" in graph and "edge_label_index" in graph:
        raise ValueError("The graph was sampled around links, so its y is not the target. Pass (graph, edge_label).")
    if "node_norm" in graph and "edge_norm" in graph:
        raise ValueError(f"GraphSAINT's subgraphs overlap, so a node would count many times. {_WHICH_NODES}")
    if "train_mask" in graph and (seeds is None or not graph.train_mask[:seeds].all()):
        raise ValueError(f"The graph has a train_mask. {_WHICH_NODES}")
    return graph.y if seeds is None or graph.y is None else graph.y[:seeds]


def check_only_seeds_count(graph: Graph, has_weights: bool) -> None:
    """Refuse targets for all the nodes of a sampled subgraph, unless they have weights."""
    seeds = count_seeds(graph.source)
    if seeds is not None and seeds < graph.rows == graph.source.num_nodes and not has_weights:
        raise ValueError(f"Only the first batch_size={seeds} nodes of this sampled subgraph are seeds. {_WHICH_NODES}")
