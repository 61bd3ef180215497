"""Does this spectrum have one, two or three peaks? The evidence weighs a better fit against more parameters."""

import math

import torch
from torch.distributions import HalfNormal, LogNormal, Normal

import laplacebnn as lb


def spectrum(wavelength, background, height, centre, width):
    return background + (height * torch.exp(-0.5 * ((wavelength[:, None] - centre) / width) ** 2)).sum(1)


def with_peaks(centres):
    # The priors say what was plausible before the measurement. The evidence depends on them, so they must be meant.
    parameters = {
        "background": lb.Parameter(10.0, prior=Normal(10.0, 10.0)),
        "height": lb.Parameter([20.0] * len(centres), prior=HalfNormal(50.0)),
        "centre": lb.Parameter(centres, bounds=(586, 593)),
        "width": lb.Parameter(0.3, prior=LogNormal(math.log(0.3), 0.5)),
    }
    return lb.curve(spectrum, parameters)


# Sodium's two D lines, in nanometres, which this instrument blurs into one lopsided bump.
torch.manual_seed(0)
wavelength = torch.linspace(586, 593, 140, dtype=torch.float64)
signal = spectrum(wavelength, 12.0, torch.tensor([40.0, 20.0]), torch.tensor([589.0, 589.6]), 0.28)
signal += 1.5 * torch.randn(140)

# The data cannot pin down a third peak, so that fit warns that its posterior is far from Gaussian.
starts = {"1 peak": [589.2], "2 peaks": [588.9, 589.7], "3 peaks": [588.8, 589.3, 589.8]}
ranking = lb.rank_models({name: with_peaks(centres) for name, centres in starts.items()}, (wavelength, signal))
print(ranking)

# k peaks can be labelled in k! ways, each a mode of its own, and Laplace sees only one of them.
log_evidences = [row["log_evidence"] + math.lgamma(len(starts[name]) + 1) for name, row in ranking.items()]
probabilities = dict(zip(ranking, torch.tensor(log_evidences).softmax(0).tolist()))
print("With every labelling counted:", {name: round(value, 3) for name, value in probabilities.items()})

best = ranking.posteriors[ranking.best]
print(best)
print("Splitting in nm:", best.derived(lambda centre: centre[1] - centre[0]))
