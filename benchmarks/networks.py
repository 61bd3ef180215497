"""Networks that several benchmarks share."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.body = nn.Sequential(
            *_normalised(inputs, outputs, 3, stride), nn.ReLU(), *_normalised(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(*(_normalised(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def _normalised(inputs, outputs, size, stride=1):
    """laplace-torch has no Kronecker factors for BatchNorm, so its parameters are frozen for both libraries."""
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs).requires_grad_(
        False
    )


def resnet18():
    """For 32 x 32 images of ten classes (He et al. 2016)."""
    layers, width = [*_normalised(3, 64, 3), nn.ReLU()], 64
    for outputs in (64, 64, 128, 128, 256, 256, 512, 512):
        layers.append(_Residual(width, outputs, outputs // width))
        width = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)).eval()


def train_classifier(net, x, y):
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, weight_decay=1e-4)
    for _ in range(30):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
    return net.eval()
