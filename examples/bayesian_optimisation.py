"""Maximise a costly function in few evaluations, with `lb.Surrogate` as BoTorch's model."""

import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.test_functions import Branin
from botorch.utils.sampling import draw_sobol_samples

import laplacebnn as lb

torch.manual_seed(0)
experiment = Branin(negate=True)  # its maximum is -0.398
x = draw_sobol_samples(experiment.bounds, 6, 1, seed=0)[:, 0]
y = experiment(x)[:, None]
for _ in range(25):
    acquisition = LogExpectedImprovement(lb.Surrogate(x, y), best_f=y.max())
    trial, _ = optimize_acqf(acquisition, experiment.bounds, q=1, num_restarts=5, raw_samples=256)
    x = torch.cat([x, trial])
    y = torch.cat([y, experiment(trial)[:, None]])
    print(f"tried ({trial[0, 0]:6.2f}, {trial[0, 1]:6.2f}) and got {y[-1, 0]:8.3f}")

print(f"best: {y.max():.4f} at {x[y.argmax()].tolist()}")
