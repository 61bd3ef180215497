"""An error bar for each pixel from a U-Net that removes the noise from made-up colour images of 64 by 64 pixels."""

import torch
from torch import nn
from torch.nn.functional import avg_pool2d, interpolate, mse_loss

import laplacebnn as lb


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.SiLU(), nn.Conv2d(outputs, outputs, 3, padding=1), nn.SiLU()
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = block(3, 8)
        self.bottom = block(8, 16)
        self.up = block(24, 8)
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        fine = self.down(x)
        coarse = interpolate(self.bottom(avg_pool2d(fine, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([fine, coarse], 1)))


def images(count):
    clean = interpolate(torch.randn(count, 3, 8, 8), size=64, mode="bicubic")
    return clean + 0.5 * torch.randn_like(clean), clean


def trained(x, y):
    network = UNet()
    adam = torch.optim.Adam(network.parameters(), lr=5e-3)
    for rows in torch.randint(len(x), (300, 4)):
        adam.zero_grad()
        mse_loss(network(x[rows]), y[rows]).backward()
        adam.step()
    return network


if __name__ == "__main__":
    torch.manual_seed(0)
    train, validation, (x, y) = images(64), images(8), images(8)

    # One image has 12,288 outputs, so "auto" samples their curvature.
    posterior = lb.fit(lb.Model(trained(*train)), train, lb.Laplace(structure="auto", optimizer=None))
    posterior = lb.tune(posterior, validation=validation)
    print(posterior)

    lower, upper = posterior.predictive(x).interval(0.95)
    coverage = ((lower < y) & (y < upper)).float().mean()
    print(f"95% intervals cover {coverage:.1%} of the pixels of new images")
