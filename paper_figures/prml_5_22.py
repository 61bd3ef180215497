"""Bishop, PRML figure 5.22: with 8 hidden units, the evidence gives a lower test loss than maximum likelihood."""

import warnings

import numpy as np
from scipy.special import logsumexp

import laplacebnn as lb
from paper_figures.style import BLACK, BLUE, GREEN, ORANGE, VERMILION, claim, panels, save

CENTRES, SPREAD = np.array([[-0.6, 0.0], [0.9, 1.1], [0.9, -1.1]]), 0.7  # class 1 has the last two
rng = np.random.default_rng(0)
component = rng.choice(3, 20_200, p=[0.5, 0.25, 0.25])
points, labels = rng.normal(CENTRES[component], SPREAD), (component > 0).astype(int)
x, y, x_test, y_test = points[:200], labels[:200], points[200:], labels[200:]

model = lb.Model(lb.mlp(2, (8,), 1, seed=0), lb.Bernoulli(), lb.Prior(1.0))
post = lb.fit(model, (x, y), progress=False)
with warnings.catch_warnings(action="ignore", category=lb.ConvergenceWarning):  # with no prior, weights grow for ever
    unregularised = lb.fit(model.replace(alpha=1e-6), (x, y), lb.Laplace(tune=None), progress=False)


def optimal(x):
    log_density = -((x[:, None] - CENTRES) ** 2).sum(2) / (2 * SPREAD**2)
    return logsumexp(log_density[:, 1:], 1, b=0.5) - log_density[:, 0]


logits = {
    "optimal": optimal,
    "maximum likelihood": lambda x: unregularised.predictive(x).output_mean[:, 0].numpy(),
    "evidence": lambda x: post.predictive(x).output_mean[:, 0].numpy(),
}
grid = np.stack(np.meshgrid(np.linspace(-3, 3, 300), np.linspace(-3.2, 3.2, 300)), -1)
figure, ax = panels(size=(6.4, 4.2))
ax.plot(*x[y == 0].T, "o", color=BLUE, fillstyle="none", markersize=4, label="class 0")
ax.plot(*x[y == 1].T, "x", color=ORANGE, markersize=4, label="class 1")
loss, wrong = {}, {}
for (name, logit), colour, line, width in zip(logits.items(), (GREEN, BLACK, VERMILION), ("--", "-", "-"), (2, 0.8, 2)):
    values = logit(grid.reshape(-1, 2)).reshape(grid.shape[:2])
    ax.contour(grid[..., 0], grid[..., 1], values, [0], colors=colour, linestyles=line, linewidths=width)
    ax.plot([], [], line, color=colour, linewidth=width, label=name)
    margin = (2 * y_test - 1) * logit(x_test)
    loss[name], wrong[name] = np.logaddexp(0, -margin).mean(), (margin < 0).mean()
ax.set(xlabel="$x_1$", ylabel="$x_2$")
figure.legend(loc="outside right center", frameon=False)
save(figure)

for title, score in (("test cross-entropy", loss), ("test error rate", wrong)):
    numbers = ", ".join(f"{name} {value:.3f}" for name, value in score.items())
    claim(score["evidence"] < score["maximum likelihood"], f"{title}: {numbers}")
print(f"alpha = {post.alpha.item():.2f}, gamma = {post.gamma.item():.1f} of {len(model.weights)} weights")
