"""Bishop, PRML figure 3.16: gamma and alpha w'w cross where the evidence has its maximum."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal

import laplacebnn as lb
from paper_figures.style import BLUE, GREY, VERMILION, claim, panels, save

BETA = 11.1
rng = np.random.default_rng(0)
x = np.r_[np.linspace(0, 1, 30), rng.uniform(0, 1, 2000)][:, None]
t = np.sin(2 * np.pi * x) + rng.normal(0, BETA**-0.5, x.shape)
basis = np.exp(-(((x - np.linspace(0, 1, 9)) / 0.1) ** 2) / 2)
train, test = (basis[:30], t[:30]), (basis[30:], t[30:])

model = lb.Model(lb.mlp(9, (), 1, seed=0), lb.Gaussian(beta=BETA), lb.Prior(1.0))
tuned = lb.fit(model, train, lb.Laplace(tune=lb.Evidence(fixed="beta")), progress=False).alpha.log().item()
grid = np.linspace(-5, 5, 101)
fits = [lb.fit(model.replace(alpha=alpha), train, lb.Laplace(tune=None), progress=False) for alpha in np.exp(grid)]
gamma = np.array([post.gamma.item() for post in fits])
penalty = np.array([(post.alpha * post.model.weights.square().sum()).item() for post in fits])
evidence = np.array([post.log_evidence for post in fits])
error = np.array([np.sqrt(np.mean((post.predictive(test[0]).mean.numpy() - test[1]) ** 2)) for post in fits])

figure, axes = panels(1, 3, size=(3.2, 3.0), sharex=True)
axes[0].plot(grid, gamma, color=VERMILION, label=r"$\gamma$")
axes[0].plot(grid, penalty, "--", color=BLUE, label=r"$\alpha\,w^\top w$")
axes[1].plot(grid, evidence, color=VERMILION)
axes[2].plot(grid, error, color=BLUE)
for ax, label in zip(axes, (r"$\gamma$ and $\alpha\,w^\top w$", "log evidence", "test RMS error")):
    ax.axvline(tuned, color=GREY, linestyle=":", label=r"re-estimated $\alpha$")
    ax.set(xlabel=r"$\ln\alpha$", ylabel=label)
axes[0].set_ylim(0, 16)
axes[0].legend(loc="upper left")
save(figure)


def exact(log_alpha):
    """The targets are jointly Gaussian, and the bias is one more basis function."""
    covariance = (train[0] @ train[0].T + 1) / np.exp(log_alpha) + np.eye(30) / BETA
    return multivariate_normal(cov=covariance).logpdf(train[1][:, 0])


peak = minimize_scalar(lambda log_alpha: -exact(log_alpha), bounds=(-5, 5)).x
after = np.argmax(penalty > gamma)
crossing = np.interp(0, (penalty - gamma)[after - 1 : after + 1], grid[after - 1 : after + 1])
worst = np.abs(evidence - [exact(log_alpha) for log_alpha in grid]).max()
claim(abs(crossing - peak) < 0.01, f"the curves cross at ln alpha = {crossing:.3f}; the exact peak is at {peak:.3f}")
claim(abs(tuned - peak) < 0.001, f"re-estimation stops at ln alpha = {tuned:.3f}")
claim(worst < 1e-6, f"the log evidence is within {worst:.0e} of the closed form")
print(f"test RMS error: {np.interp(tuned, grid, error):.3f} there, and {error.min():.3f} at best")
