"""Graph networks from PyTorch Geometric, against a dense Jacobian."""

import pytest
import torch
from torch import nn
from torch.utils.data import Subset
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader, NodeLoader
from torch_geometric.nn import GATConv, GCNConv, global_mean_pool
from torch_geometric.sampler import BaseSampler, SamplerOutput

import laplacebnn as lb
from laplacebnn.core import memory
from tests import reference
from tests.problems import close, randn

AS_GIVEN = lb.Laplace(optimizer=None, tune=None)


class ByNode(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(0)
        self.first = GCNConv(3, 4)
        self.second = GATConv(4, outputs)
        self.double()

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


class ByGraph(ByNode):
    def forward(self, x, edge_index, batch):
        return global_mean_pool(super().forward(x, edge_index), batch)


class OfTheWholeObject(ByGraph):
    def forward(self, data):
        return super().forward(data.x, data.edge_index, data.batch)


def graph(nodes, seed=0, **more):
    edges = torch.randint(nodes, (2, 3 * nodes), generator=torch.Generator().manual_seed(seed))
    return Data(x=randn(nodes, 3, seed=seed), edge_index=edges, **more)


def dense_output_covariance(net, inputs, error):
    curvature = reference.gauss_newton(net, inputs, error)
    jacobian = reference.jacobian(net, inputs)[1].flatten(0, 1)
    return jacobian @ torch.linalg.inv(curvature + torch.eye(len(curvature))) @ jacobian.T


def masked_nodes():
    labels = torch.arange(20) % 3
    return graph(20, y=labels, train_mask=torch.arange(20) < 8)


def node_model():
    return lb.Model(ByNode(3), lb.Categorical(), lb.Prior(alpha=1.0))


@pytest.mark.parametrize("as_dict", [False, True])
def test_masked_nodes_of_one_graph(as_dict):
    data = masked_nodes()
    tensors = {"x": data.x, "edge_index": data.edge_index}
    x = tensors if as_dict else data
    post = lb.fit(node_model(), (x, lb.Targets(data.y, weight=data.train_mask)), AS_GIVEN)

    def error(output):
        return nn.functional.cross_entropy(output[:8], data.y[:8], reduction="sum")

    expected = dense_output_covariance(ByNode(3), tensors, error)
    close(post.output_covariance(x), expected)
    close(post.predictive(x).output_variance.flatten(), expected.diagonal())


@pytest.mark.parametrize("network", [ByGraph, OfTheWholeObject])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_batches_of_graphs(network, batch_size):
    graphs = [graph(3 + seed, seed, y=randn(1, 1, seed=seed)) for seed in range(9)]
    loader = DataLoader(graphs, batch_size=batch_size)
    post = lb.fit(lb.Model(network(1), lb.Gaussian(5.0), lb.Prior(alpha=1.0)), loader, AS_GIVEN)
    whole = Batch.from_data_list(graphs)
    tensors = {"x": whole.x, "edge_index": whole.edge_index, "batch": whole.batch}
    expected = dense_output_covariance(ByGraph(1), tensors, reference.squared_error(whole.y, 5.0)).diagonal()
    close(post.predictive(loader).epistemic_variance[:, 0], expected)
    close(post.predictive(graphs[2]).epistemic_variance[:, 0], expected[2:3])


@pytest.mark.parametrize("structure", ["full", "kron", "ekfac", "diag", "matrix_free", "auto", lb.Nystrom(5)], ids=str)
def test_every_structure_tunes_and_saves_on_a_graph(structure, tmp_path):
    data = masked_nodes()
    train, held_out = ((data, lb.Targets(data.y, weight=mask)) for mask in (data.train_mask, ~data.train_mask))
    post = lb.fit(node_model(), train, lb.Laplace(structure=structure, optimizer=None), seed=0)
    post = lb.tune(post, validation=held_out)
    lb.save(post, tmp_path / "post.safetensors")
    loaded = lb.load(tmp_path / "post.safetensors", net=ByNode(3))
    close(loaded.predictive(data).probs, post.predictive(data).probs)
    assert lb.compare({"graph": post}, held_out)["graph"]["log_likelihood"] > -1.5


@pytest.mark.slow
def test_the_default_fit_trains_a_graph_network():
    data = graph(60)
    y = ByNode(1)(3 * data.x, data.edge_index).detach()
    y = (y - y.mean()) / y.std()
    post = lb.fit(lb.Model(ByNode(1)), (data, lb.Targets(y, weight=torch.arange(60) < 45)))
    assert (post.predictive(data).mean - y)[45:].square().mean() < 0.3


def test_a_graph_larger_than_a_batch_gets_the_same_temperature(monkeypatch):
    data = graph(40, y=torch.arange(40) % 3)
    expected = lb.fit(node_model(), data, lb.Laplace(optimizer=None)).predictive(data).probs
    monkeypatch.setitem(memory.BATCH_NUMEL, "cpu", 2000)
    close(lb.fit(node_model(), data, lb.Laplace(optimizer=None)).predictive(data).probs, expected)


def test_the_last_layer_of_a_graph_network():
    data = masked_nodes()
    post = lb.fit(node_model().restrict("last_layer"), (data, lb.Targets(data.y, weight=data.train_mask)), AS_GIVEN)
    net = ByNode(3).requires_grad_(False)
    for name in post.std():
        assert name.startswith("second")
        net.get_parameter(name).requires_grad_()

    def error(output):
        return nn.functional.cross_entropy(output[:8], data.y[:8], reduction="sum")

    close(post.output_covariance(data), dense_output_covariance(net, (data.x, data.edge_index), error))


def test_a_dataset_of_graphs_needs_no_loader():
    graphs = [graph(4, seed, y=randn(1, 1, seed=seed)) for seed in range(5)]
    model = lb.Model(ByGraph(1))
    expected = lb.fit(model, DataLoader(graphs), AS_GIVEN).log_evidence
    for source in (graphs, Subset(graphs, range(5))):
        close(lb.fit(model, source, AS_GIVEN).log_evidence, expected)


def test_a_mask_on_the_graph_is_not_ignored():
    with pytest.raises(ValueError, match="train_mask"):
        lb.fit(node_model(), masked_nodes(), AS_GIVEN)


def test_a_graph_that_the_network_hides_is_refused():
    data = graph(20)

    class Hiding(ByNode):
        def forward(self, x):
            return super().forward(x, data.edge_index)

    with pytest.raises(ValueError, match="graph"):
        lb.fit(lb.Model(Hiding(1)), (data.x, randn(20, 1)), AS_GIVEN)


class OfPoints(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(3, 1).double()

    def forward(self, pos, batch):
        return self.head(global_mean_pool(pos, batch))


class OfABatch(OfPoints):
    def forward(self, batch, scale=1.0):
        return scale * super().forward(batch.pos, batch.batch)


@pytest.mark.parametrize("network", [OfPoints, OfABatch])
@pytest.mark.parametrize("join", [Batch.from_data_list, lambda clouds: DataLoader(clouds, 3), list])
def test_point_clouds_have_the_posterior_of_their_centres(network, join):
    clouds = [Data(pos=randn(4 + seed % 3, 3, seed=seed), y=randn(1, seed=seed)) for seed in range(7)]
    post = lb.fit(lb.Model(network(), lb.Gaussian(5.0), lb.Prior(1.0)), join(clouds), lb.Laplace(tune=None))
    design = nn.functional.pad(torch.stack([cloud.pos.mean(0) for cloud in clouds]), (0, 1), value=1.0)
    covariance = torch.linalg.inv(5 * design.T @ design + torch.eye(4))
    weights = 5 * covariance @ design.T @ torch.cat([cloud.y for cloud in clouds])
    close(post.covariance(), covariance)
    close(post.predictive(join(clouds)).mean[:, 0], design @ weights, 1e-5)


class EveryNeighbour(BaseSampler):
    """Puts the seeds first, as every sampler does, and then all the other nodes."""

    def __init__(self, data):
        self.data = data

    def sample_from_nodes(self, index):
        everything = torch.arange(self.data.num_nodes)
        nodes = torch.cat([index.node, everything[~torch.isin(everything, index.node)]])
        row, column = nodes.argsort()[self.data.edge_index]
        return SamplerOutput(nodes, row, column, torch.arange(len(row)), metadata=(index.input_id, None))

    def sample_from_edges(self, index, neg_sampling=None):
        raise NotImplementedError


class OfSeeds(ByNode):
    def forward(self, batch):
        return super().forward(batch.x, batch.edge_index)[: batch.batch_size]


def sampled(data, nodes, batch_size=3):
    return NodeLoader(data, EveryNeighbour(data), input_nodes=nodes, batch_size=batch_size)


@pytest.mark.parametrize(("network", "batch_size"), [(ByNode, 3), (ByNode, 7), (OfSeeds, 3)])
def test_sampled_subgraphs_count_and_predict_only_their_seeds(network, batch_size):
    data = masked_nodes()
    whole = lb.fit(node_model(), (data, lb.Targets(data.y, weight=data.train_mask)), AS_GIVEN)
    model = lb.Model(network(3), lb.Categorical(), lb.Prior(alpha=1.0))
    post = lb.fit(model, sampled(data, data.train_mask, batch_size), AS_GIVEN)
    close(post.covariance(), whole.covariance())
    close(post.predictive(sampled(data, ~data.train_mask, 6)).probs, whole.predictive(data).probs[8:])


def test_a_sampled_subgraph_is_refused_if_other_nodes_would_count():
    data = masked_nodes()
    with pytest.raises(ValueError, match="train_mask"):
        lb.fit(node_model(), sampled(data, None), AS_GIVEN)
    batch = next(iter(sampled(data, data.train_mask)))
    with pytest.raises(ValueError, match="batch_size=3"):
        lb.fit(node_model(), (batch, batch.y), AS_GIVEN)
    by_mask = lb.fit(node_model(), (batch, lb.Targets(batch.y, weight=torch.arange(20) < 3)), AS_GIVEN)
    close(by_mask.log_evidence, lb.fit(node_model(), batch, AS_GIVEN).log_evidence)


@pytest.mark.parametrize(
    ("marks", "words"), [(("input_id", "edge_label_index"), "edge_label"), (("node_norm", "edge_norm"), "overlap")]
)
def test_subgraphs_whose_y_is_not_the_target_are_refused(marks, words):
    data = graph(6, y=torch.arange(6) % 3, **dict.fromkeys(marks, torch.ones(6)))
    with pytest.raises(ValueError, match=words):
        lb.fit(node_model(), [data], AS_GIVEN)
