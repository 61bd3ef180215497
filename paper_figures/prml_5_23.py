"""Bishop, PRML figure 5.23: moderating the outputs leaves the 0.5 contour in place, and spreads the others."""

import numpy as np
from scipy.special import expit

import laplacebnn as lb
from paper_figures.style import BLACK, BLUE, GREY, ORANGE, claim, panels, save

CENTRES, SPREAD = np.array([[-0.6, 0.0], [0.9, 1.1], [0.9, -1.1]]), 0.7  # class 1 has the last two
rng = np.random.default_rng(0)
component = rng.choice(3, 20_200, p=[0.5, 0.25, 0.25])  # the draws of prml_5_22
x, y = rng.normal(CENTRES[component], SPREAD)[:200], (component[:200] > 0).astype(int)

post = lb.fit(lb.Model(lb.mlp(2, (8,), 1, seed=0), lb.Bernoulli(), lb.Prior(1.0)), (x, y), progress=False)
grid = np.stack(np.meshgrid(np.linspace(-3, 3, 150), np.linspace(-3.2, 3.2, 150)), -1)
pred = post.predictive(grid.reshape(-1, 2))
logit, variance, moderated = (
    part.numpy().reshape(grid.shape[:2]) for part in (pred.output_mean, pred.output_variance, pred.probs)
)
plain = expit(logit)

figure, axes = panels(1, 2, size=(4.0, 3.9), sharex=True, sharey=True)
for ax, probs, title in zip(axes, (plain, moderated), ("Plain outputs", "Moderated outputs")):
    ax.plot(*x[y == 0].T, "o", color=BLUE, fillstyle="none", markersize=4, alpha=0.7, label="class 0")
    ax.plot(*x[y == 1].T, "x", color=ORANGE, markersize=4, label="class 1")
    for levels, colour, line in (([0.5], BLACK, "-"), ([0.3, 0.7], GREY, "--"), ([0.1, 0.9], GREY, ":")):
        ax.contour(grid[..., 0], grid[..., 1], probs, levels, colors=colour, linestyles=line, linewidths=1.4)
        ax.plot([], [], line, color=colour, label="p = " + " and ".join(map(str, levels)))
    ax.set(xlabel="$x_1$", title=title)
axes[0].set_ylabel("$x_2$")
figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
save(figure)

moved = ((plain > 0.5) != (moderated > 0.5)).sum()
claim(moved == 0, f"{moved} of {plain.size:,} grid points change sides of the 0.5 contour")
for level in (0.1, 0.3, 0.7, 0.9):
    before, after = (((probs - 0.5) * (level - probs) > 0).mean() for probs in (plain, moderated))
    claim(after > before, f"the area between the 0.5 and {level} contours grows from {before:.1%} to {after:.1%}")
nodes, masses = np.polynomial.hermite_e.hermegauss(80)
integral = expit(logit[..., None] + np.sqrt(variance)[..., None] * nodes) @ masses / masses.sum()
worst = np.abs(moderated - integral).max()
claim(worst < 0.02, f"the moderated output is within {worst:.3f} of quadrature over the logit")
