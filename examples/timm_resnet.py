"""A new head with error bars on timm's ResNet-18, which it downloads. It learns five digits, and doubts the others."""

import timm
import torch
from sklearn.datasets import load_digits

import laplacebnn as lb

torch.manual_seed(0)
pixels, labels = (torch.tensor(values[:600]) for values in load_digits(return_X_y=True))
images = torch.nn.functional.interpolate(pixels.float().view(-1, 1, 8, 8) / 8 - 1, size=32, mode="bilinear")
seen = labels < 5
x, y = images[seen], labels[seen]

network = timm.create_model("resnet18.a1_in1k", pretrained=True, in_chans=1, num_classes=5)
head = lb.Model(network, lb.Categorical()).restrict("last_layer")
posterior = lb.fit(head, (x[:200], y[:200]), lb.Laplace(structure="auto"))
print(posterior)

known = posterior.predictive(x[200:])
unknown = posterior.predictive(images[~seen])
accuracy = (known.probs.argmax(1) == y[200:]).float().mean()
print(f"accuracy {accuracy:.0%}")
print(f"entropy {known.entropy().mean():.2f} on those digits, and {unknown.entropy().mean():.2f} on the others")
