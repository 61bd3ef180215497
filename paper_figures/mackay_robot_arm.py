"""MacKay 1992, the robot arm: the evidence has an Occam hill, and is higher for networks with a lower test error.

Among networks that are large enough to fit the data, the correlation is stronger with three alphas than with one.
Smaller networks underfit, which either prior detects, so the correlation over all sizes is printed as well.
"""

import numpy as np
from scipy.stats import spearmanr

import laplacebnn as lb
from paper_figures.style import BLUE, VERMILION, claim, panels, save

SIZES = [5, 6, 7, 8, 10, 12, 14, 17, 20]
LARGE = slice(SIZES.index(8), None)
DATA_SEEDS = range(5, 13)
WEIGHT_SEEDS = range(2)
N_TRAIN = 200
N_TEST = 2000
PRIORS = {"one alpha": "all", "three alphas": {"inputs": "0.weight", "biases": "0.bias", "outputs": "2.*"}}
METHOD = lb.Laplace(tune=lb.Evidence(keep="last", fixed="beta", warmup=30))


def robot_arm(seed):
    """Return the two joint angles [N, 2] and the noisy position of the arm's tip [N, 2]."""
    rng = np.random.default_rng(seed)
    n_rows = N_TRAIN + N_TEST
    first = rng.choice([-1, 1], n_rows) * rng.uniform(0.453, 1.932, n_rows)
    second = rng.uniform(0.534, 3.142, n_rows)
    tip = np.c_[2 * np.cos(first) + 1.3 * np.cos(first + second), 2 * np.sin(first) + 1.3 * np.sin(first + second)]
    return np.c_[first, second], tip + rng.normal(0, 0.05, tip.shape)


def scores(groups, data_seed, hidden, weight_seed):
    """Fit one network, and return its log evidence and its test RMS error."""
    x, y = robot_arm(data_seed)
    model = lb.Model(lb.mlp(2, (hidden,), 2, seed=weight_seed), lb.Gaussian(beta=400), lb.Prior(0.01, groups=groups))
    post = lb.fit(model, (x[:N_TRAIN], y[:N_TRAIN]), METHOD, progress=False)
    residuals = post.predictive(x[N_TRAIN:]).mean.numpy() - y[N_TRAIN:]
    return post.log_evidence, np.sqrt(np.mean(residuals**2))


def rank_correlations(evidence, error):
    """Return Spearman's correlation within each draw of the data, from arrays [draws, sizes, starts]."""
    return np.array([spearmanr(one.ravel(), other.ravel()).statistic for one, other in zip(evidence, error)])


figure, (left, middle, right) = panels(1, 3, size=(3.4, 3.4))
draws = range(1, len(DATA_SEEDS) + 1)
hill = {}
correlation = {}
median_error = {}
for (name, groups), colour, marker, line in zip(PRIORS.items(), (BLUE, VERMILION), "os", ("--", "-")):
    runs = [[[scores(groups, seed, size, start) for start in WEIGHT_SEEDS] for size in SIZES] for seed in DATA_SEEDS]
    evidence, error = np.moveaxis(runs, -1, 0)
    hill[name] = evidence.max(2).mean(0)
    median_error[name] = np.median(error, (1, 2))
    correlation[name] = rank_correlations(evidence[:, LARGE], error[:, LARGE])
    print(f"{name}: over all sizes, the mean rank correlation is {rank_correlations(evidence, error).mean():.2f}")
    look = {"color": colour, "marker": marker, "fillstyle": "none", "markersize": 5}
    left.plot(SIZES, hill[name], line, **look, label=name)
    middle.plot(error[0, LARGE].ravel(), evidence[0, LARGE].ravel(), linestyle="", **look)
    right.plot(draws, correlation[name], linestyle="", **look)
    right.axhline(correlation[name].mean(), color=colour, linestyle=line, linewidth=1)
left.set(xlabel="hidden units", ylabel="log evidence", xticks=SIZES, title="Best start, mean of the draws")
middle.set(xlabel="test RMS error", ylabel="log evidence", title="Draw 1, from 8 hidden units up")
right.set(xlabel="draw of the data", ylabel="rank correlation (lines: mean)", xticks=draws)
right.set_ylim(bottom=-1)
right.set_title("Each draw, from 8 hidden units up")
figure.legend(loc="outside lower center", ncols=2, frameon=False)
save(figure)

for name, curve in hill.items():
    rise, fall = curve.max() - curve[[0, -1]]
    peak = f"{name}: the log evidence peaks at {SIZES[curve.argmax()]} hidden units"
    claim(min(rise, fall) > 5, f"{peak}, {rise:.0f} nats above {SIZES[0]} units and {fall:.0f} above {SIZES[-1]}")
one, three = (values.mean() for values in correlation.values())
claim(
    three < one < 0,
    f"from 8 units up, the mean rank correlation is {one:.2f} with one alpha and {three:.2f} with three",
)
one, three = median_error.values()
claim(all(three < one), f"three alphas lower each draw's median test error: {one.mean():.4f} to {three.mean():.4f}")
