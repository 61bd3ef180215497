"""How does a drug's level in the blood vary between people? Each subject has rates of their own, which are pooled."""

import math

import numpy as np
import torch
from matplotlib.figure import Figure

import laplacebnn as lb

CLEARANCE = 3.0


def log_concentration(x, log_absorption, log_clearance, log_volume):
    """One compartment after an oral dose. The parameters are logarithms, so every subject's values are positive."""
    absorption = log_absorption.exp()
    elimination = (log_clearance - log_volume).exp()
    rise_and_fall = torch.exp(-elimination * x["hours"]) - torch.exp(-absorption * x["hours"])
    return (x["dose"] * absorption * rise_and_fall / (absorption - elimination)).log() - log_volume


# Twelve subjects each take a dose in mg, and give nine samples. The assay is good to 10%.
torch.manual_seed(0)
hours = torch.tensor([0.25, 0.5, 1, 2, 4, 6, 9, 12, 24], dtype=torch.float64)
subject = torch.arange(12).repeat_interleave(len(hours))
x = {"hours": hours.repeat(12), "dose": 200.0 + 100 * (subject % 3)}
true_logs = torch.tensor([1.5, CLEARANCE, 30.0]).log() + torch.tensor([0.5, 0.3, 0.2]) * torch.randn(12, 3)
measured = (log_concentration(x, *true_logs[subject].T) + 0.1 * torch.randn(len(subject))).exp()
y = lb.Targets(measured, group=subject + 1)

starts = {"log_absorption": 0.0, "log_clearance": 1.0, "log_volume": 3.0}
pooled = {name: lb.Parameter(start, by_group="pooled") for name, start in starts.items()}
post = lb.fit(lb.curve(log_concentration, pooled, lb.LogNormal(), correlated=False), (x, y))
print(post)

clearance = post.derived(lambda log_clearance: log_clearance.exp())
half_life = post.derived(lambda log_clearance, log_volume: math.log(2) * (log_volume - log_clearance).exp())
for name, row in {"clearance in l/h": clearance, "half-life in h": half_life}.items():
    print(f"The typical {name} is {row['estimate']:.2f}, from {row['lower']:.2f} to {row['upper']:.2f}.")

# A subject's own samples narrow the prediction of their next dose.
trough = {"hours": np.array([12.0]), "dose": np.array([300.0])}
known, new = (torch.cat(post.predictive(trough, group=label).interval()).flatten().tolist() for label in (1, None))
print(f"12 h after 300 mg, subject 1 will have {known[0]:.1f} to {known[1]:.1f} mg/l,", end=" ")
print(f"and a new subject {new[0]:.1f} to {new[1]:.1f}.")

figure = Figure(figsize=(9, 6), layout="constrained")
lb.plots.by_group(post, (x, y), figure=figure)
figure.supylabel("concentration (mg/l)", fontsize="medium")
figure.savefig("pharmacokinetics.png", dpi=130)
print("Each subject's curve is in pharmacokinetics.png.")
