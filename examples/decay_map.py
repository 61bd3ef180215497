"""Map a decay rate over an image: photon counts in 32 time bins at each of 64 by 64 pixels."""

import numpy as np
from matplotlib.figure import Figure

import laplacebnn as lb

SIDE = 64
rows, columns = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
true_rate = 0.4 + 0.2 * columns + 0.6 * (np.hypot(rows - 0.2, columns + 0.2) < 0.35)
brightness = 300 * np.exp(-1.5 * (rows**2 + columns**2))
t = np.linspace(0, 6, 32)
stack = np.random.default_rng(0).poisson(brightness[..., None] * np.exp(-true_rate[..., None] * t))
stack[10:13, 50:53] = 0  # dead pixels


def log_counts(t, log_height, rate):
    return log_height - rate * t


model = lb.curve(log_counts, {"log_height": 3.0, "rate": 0.5}, lb.Poisson())
fits = lb.fit_each(model, (t, stack.reshape(-1, len(t))))
print(fits)

is_fitted = fits.converged.reshape(SIDE, SIDE)
rate, std = (np.where(is_fitted, own["rate"].reshape(SIDE, SIDE), np.nan) for own in (fits.estimate, fits.std))
errors = (rate - true_rate) / std
coverage = np.mean(abs(errors[is_fitted]) < 1.96)
print(f"{coverage:.1%} of the 95% intervals hold the true rate")

figure = Figure(figsize=(11, 3.2), layout="constrained")
maps = {"decay rate": rate, "its standard deviation": std, "error, in standard deviations": errors}
styles = ({}, {"cmap": "magma"}, {"cmap": "RdBu", "vmin": -4, "vmax": 4})
for axes, (title, values), style in zip(figure.subplots(1, 3), maps.items(), styles):
    figure.colorbar(axes.imshow(values, **style))
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig("decay_map.png", dpi=90)
