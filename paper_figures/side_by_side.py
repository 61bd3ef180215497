"""Laplace, mean-field VI, a flow, SVGD and HMC on one regression, with each one's distance from HMC."""

import math

import torch

import laplacebnn as lb
from paper_figures.style import BLACK, BLUE, claim, panels, save

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
x, x_test = 4 * torch.rand(30, 1) - 2, torch.linspace(-3, 3, 200)[:, None]
train, test = ((inputs, (1.5 * inputs).sin() + 0.2 * torch.randn_like(inputs)) for inputs in (x, x_test))

laplace = lb.fit(lb.Model(lb.mlp(1, (6,), 1, seed=0), prior=lb.Prior(1.0)), train, seed=0)
methods = {
    "mean field": lb.VI("mean_field"),
    "planar flow": lb.VI("planar", base=laplace),
    "SVGD": lb.SVGD(),
    "HMC": lb.HMC(),
}
fits = {"Laplace": laplace} | {name: lb.fit(laplace.model, train, method, seed=0) for name, method in methods.items()}
table = lb.compare(fits, test, reference="HMC")
distances = {name: table[name]["distance"] for name in fits if name != "HMC"}

figure, axes = panels(2, 3, size=(3.1, 2.6))
bounds = torch.cat(fits["HMC"].predictive(x_test).interval(0.95), 1)
for ax, (name, post) in zip(axes.flat, fits.items()):
    lb.plots.predictive_band(post, x_test, data=train, ax=ax).get_legend().remove()
    ax.plot(x_test, bounds, color=BLACK, ls="--", lw=0.8, label=["95%, HMC", None])
    ax.set(title=name, ylim=(-2.2, 2.2))
figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=5)
last = axes[1, 2]
last.bar_label(last.barh(list(distances), list(distances.values()), color=BLUE), fmt="%.3f", padding=2)
last.set(xlabel="mean KL divergence, nats", title="distance from HMC", xlim=(0, 1.3 * max(distances.values())))
last.invert_yaxis()
save(figure)

print(table)
health = fits["HMC"].health
claim(fits["HMC"].converged, f"HMC converged, with R-hat {health.worst_r_hat:.3f} and ESS {health.least_ess:.0f}")
for name, distance in distances.items():
    claim(fits[name].converged and 0 <= distance < math.inf, f"{name} converged, and is {distance:.3f} from HMC")
