"""Bishop, PRML figure 3.17: as gamma goes from 0 to 10, the weights grow from 0 to their least-squares values."""

import numpy as np
from matplotlib import cycler

import laplacebnn as lb
from paper_figures.style import BLACK, COLOURS, claim, panels, save

BETA = 11.1
rng = np.random.default_rng(0)
x = np.linspace(0, 1, 30)[:, None]
t = np.sin(2 * np.pi * x) + rng.normal(0, BETA**-0.5, x.shape)
basis = np.exp(-(((x - np.linspace(0, 1, 9)) / 0.1) ** 2) / 2)

model = lb.Model(lb.mlp(9, (), 1, seed=0), lb.Gaussian(beta=BETA), lb.Prior(1.0))
alphas = np.geomspace(1e7, 1e-7, 120)
fits = [lb.fit(model.replace(alpha=alpha), (basis, t), lb.Laplace(tune=None), progress=False) for alpha in alphas]
gamma = np.array([post.gamma.item() for post in fits])
weights = np.array([post.model.weights.numpy() for post in fits])
least_squares = np.linalg.lstsq(np.c_[basis, np.ones(30)], t[:, 0], rcond=None)[0]

figure, ax = panels(size=(6.4, 3.8))
ax.set_prop_cycle(cycler(linestyle=["-", "--"]) * cycler(color=COLOURS[:5]))
ax.plot(gamma, weights, label=[*(f"$w_{i}$" for i in range(1, 10)), "bias"])
ax.plot([10] * 10, least_squares, "o", color=BLACK, fillstyle="none", markersize=5, label="least squares")
ax.set(xlabel=r"well-determined weights, $\gamma$", ylabel="most probable weight")
figure.legend(loc="outside right center", frameon=False)
save(figure)

start, end = np.abs(weights[0]).max(), np.abs(weights[-1] - least_squares).max()
length = np.linalg.norm(weights, axis=1)
claim(gamma[0] < 1e-3 and start < 1e-3, f"at gamma = {gamma[0]:.4f} the weights are within {start:.0e} of 0")
claim(gamma[-1] > 9.999 and end < 1e-3, f"at gamma = {gamma[-1]:.4f} they are within {end:.0e} of least squares")
claim((np.diff(gamma) > 0).all() and (np.diff(length) > 0).all(), f"|w| rises with gamma, up to {length[-1]:.2f}")
