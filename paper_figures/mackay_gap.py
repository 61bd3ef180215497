"""MacKay 1992: the error bars of an interpolant widen across a gap in the data."""

import numpy as np

import laplacebnn as lb
from paper_figures.style import VERMILION, claim, panels, save

NOISE = 0.1


def truth(x):
    return np.sin(2.5 * x) + 0.4 * np.cos(4.5 * x)


rng = np.random.default_rng(0)
x = np.r_[rng.uniform(-2, -0.6, 40), rng.uniform(0.6, 2, 40)]
y = truth(x) + rng.normal(0, NOISE, 80)
post = lb.fit(lb.Model(lb.mlp(1, (30,), 1, seed=0), prior=lb.Prior(1.0)), (x, y), progress=False)

grid = np.linspace(-2.05, 2.05, 500)
figure, ax = panels(size=(9.0, 3.4))
lb.plots.predictive_band(post, grid, data=(x, y), ax=ax)
ax.plot(grid, truth(grid), "--", color=VERMILION, linewidth=1.2, label="true function")
ax.set_xlim(grid[0], grid[-1])
ax.spines[["top", "right"]].set_visible(False)
ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=5, frameon=False, fontsize=9)
save(figure)

middle, usual = (post.predictive(where).epistemic_variance.sqrt().median().item() for where in (np.zeros(1), x))
claim(middle > 3 * usual, f"the mean's error bar is {middle:.3f} mid-gap, and {usual:.3f} at the median data point")
for name, where in (("in the gap", np.linspace(-0.6, 0.6, 121)), ("at x = -2.5 and 2.5", np.array([-2.5, 2.5]))):
    pred = post.predictive(where)
    miss = np.abs(pred.mean.numpy() - truth(where)[:, None]) / pred.epistemic_variance.sqrt().numpy()
    print(f"{name} the true function is up to {miss.max():.1f} error bars from the mean")
print(f"noise {post.beta**-0.5:.3f} (true {NOISE}); gamma = {post.gamma.item():.1f} of {len(post.model.weights)}")
