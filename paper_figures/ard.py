"""MacKay 1994 and Neal 1996: under ARD, the alphas of irrelevant inputs are orders of magnitude larger.

The problem is Neal's robot arm with six inputs: the two angles, a noisy copy of each, and two of pure noise.
"""

import numpy as np

import laplacebnn as lb
from paper_figures.style import BLUE, GREEN, VERMILION, claim, panels, save

rng = np.random.default_rng(0)
first, second = rng.choice([-1, 1], 2200) * rng.uniform(0.453, 1.932, 2200), rng.uniform(0.534, 3.142, 2200)
y = np.c_[2 * np.cos(first) + 1.3 * np.cos(first + second), 2 * np.sin(first) + 1.3 * np.sin(first + second)]
y += rng.normal(0, 0.05, y.shape)
x = np.c_[first, second, rng.normal(np.c_[first, second], 0.02), rng.normal(0, 1, (2200, 2))]
x = (x - x[:200].mean(0)) / x[:200].std(0)

posts, errors = {}, {}
for groups in ("ard", "tensor"):
    model = lb.Model(lb.mlp(6, (16,), 2, seed=0), prior=lb.Prior(1.0, groups=groups))
    posts[groups] = lb.fit(model, (x[:200], y[:200]), progress=False)
    errors[groups] = np.sqrt(np.mean((posts[groups].predictive(x[200:]).mean.numpy() - y[200:]) ** 2))
post = posts["ard"]
alpha, path = post.alpha[:6].numpy(), np.array([entry.alpha[:6].numpy() for entry in post.history])

figure, (left, right) = panels(1, 2, size=(4.2, 3.4), sharey=True)
kinds = (("angle", BLUE, "-", "o"), ("noisy copy", GREEN, "--", "s"), ("pure noise", VERMILION, ":", "^"))
for pair, (name, colour, line, marker) in zip(([0, 1], [2, 3], [4, 5]), kinds):
    left.plot(path[:, pair], line, color=colour, label=[name, "_"])
    right.plot(pair, alpha[pair], marker, color=colour, markersize=7)
left.set(xlabel="round", ylabel=r"$\alpha$ of the input's weights", yscale="log", title="Re-estimation")
left.legend(loc="upper left")
right.set_xticks(range(6), [f"{name} {number}" for name in ("angle", "copy", "noise") for number in (1, 2)])
right.set(xlabel="input", xlim=(-0.5, 5.5), title="Result")
right.grid(axis="y", alpha=0.3)
save(figure)

print("alphas:", ", ".join(f"{value:.2g}" for value in alpha))
ratio = alpha[4:].min() / alpha[:2].max()
claim(ratio > 100, f"each noise input's alpha is at least {ratio:.0e} times each angle's")
claim(errors["ard"] < errors["tensor"], f"test RMS error: {errors['ard']:.4f} with ARD, {errors['tensor']:.4f} without")
