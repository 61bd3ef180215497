"""Error bars for a PyTorch Geometric network: on the unlabelled nodes of one graph, and on whole graphs."""

import torch
from torch_geometric.data import Data
from torch_geometric.datasets import KarateClub
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, global_mean_pool
from torch_geometric.utils import erdos_renyi_graph

import laplacebnn as lb

torch.manual_seed(0)
club = KarateClub()[0]
known = torch.arange(club.num_nodes) % 2 == 0
network = GCN(club.num_features, 8, num_layers=2, out_channels=4)
adam = torch.optim.Adam(network.parameters(), lr=0.02, weight_decay=1e-3)
for _ in range(100):
    adam.zero_grad()
    torch.nn.functional.cross_entropy(network(club.x, club.edge_index)[known], club.y[known]).backward()
    adam.step()

# A node with no label is a target of weight 0.
labelled = (club, lb.Targets(club.y, weight=known))
posterior = lb.fit(lb.Model(network, lb.Categorical()), labelled, lb.Laplace(optimizer=None))
confidence, guess = posterior.predictive(club).probs[~known].max(1)
accuracy = (guess == club.y[~known]).float().mean()
print(f"unlabelled nodes: {accuracy:.0%} right, at a mean confidence of {confidence.mean():.0%}")


class Pooled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = GCN(1, 4, num_layers=2, out_channels=1, act="tanh")

    def forward(self, x, edge_index, batch):
        return global_mean_pool(self.layers(x, edge_index), batch)


graphs = []
for nodes in torch.randint(4, 10, (120,)).tolist():
    x = torch.randn(nodes, 1)
    graphs.append(Data(x, erdos_renyi_graph(nodes, 0.4), y=2.5 * x.mean(0, keepdim=True) + 0.2 * torch.randn(1, 1)))

posterior = lb.fit(lb.Model(Pooled()), DataLoader(graphs[:60], batch_size=60))
scores = lb.compare({"whole graphs": posterior}, DataLoader(graphs[60:], batch_size=20))
print(scores)
