"""Minibatches that cost a peer as little as ours cost us."""

import math

import torch
from torch.utils.data import TensorDataset


class Batches:
    """What laplace-torch needs of a `DataLoader`, without fetching and collating the rows one by one."""

    def __init__(self, x, y, size, shuffle=False):
        self.dataset = TensorDataset(x, y)
        self._size = size
        self._shuffle = shuffle

    def __len__(self):
        return math.ceil(len(self.dataset) / self._size)

    def __iter__(self):
        x, y = self.dataset.tensors
        if self._shuffle:
            order = torch.randperm(len(x))
            x = x[order]
            y = y[order]
        return zip(x.split(self._size), y.split(self._size))


def endless_rows(n_rows, size):
    """Yield the indices of whole batches for ever, with one shuffle for each pass over the rows."""
    while True:
        yield from torch.randperm(n_rows)[: n_rows - n_rows % size].split(size)
