"""Forecast a monthly series with a trend and a season, whose noise lingers from one month to the next."""

import math

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.signal import lfilter
from torch.distributions import Normal

import laplacebnn as lb


def trend_and_season(month, level, trend, sine, cosine):
    angle = 2 * math.pi * month / 12
    return level + trend * month + sine * angle.sin() + cosine * angle.cos()


# Twenty years of readings.
month = np.arange(240)
lingering = lfilter([1], [1, -0.9], np.random.default_rng(0).normal(0, 0.6, 340))[100:]
reading = trend_and_season(torch.tensor(month), 50.0, 0.1, 3.0, 1.0).numpy() + lingering
y = lb.Targets(reading, position=month)

# The evidence needs proper priors. AR(0) is independent noise.
widths = {"level": 100.0, "trend": 1.0, "sine": 10.0, "cosine": 10.0}
parameters = {name: lb.Parameter(0.0, prior=Normal(0.0, width)) for name, width in widths.items()}
models = {f"AR({p})": lb.curve(trend_and_season, parameters, lb.Gaussian(correlation=lb.AR(p))) for p in (0, 1)}
past = month < 216
ranking = lb.rank_models(models, (month[past], y[past]))
print(ranking)
post = ranking.posteriors[ranking.best]
print(post)

# Each half year, fit the past and forecast the next quarter. The positions start it from the last residuals.
scores = {}
for name, model in models.items():
    quarters = []
    for now in range(120, 240, 6):
        fit = lb.fit(model, (month[:now], y[:now]))
        quarters.append(lb.compare({name: fit}, (month[now : now + 3], y[now : now + 3]))[name])
    scores[name] = {key: np.mean([row[key] for row in quarters]) for key in ("log_likelihood", "coverage")}
    print(f"{name}: log-likelihood {scores[name]['log_likelihood']:.2f}, 95% coverage {scores[name]['coverage']:.0%}")

figure = Figure(figsize=(9, 4), layout="constrained")
axes = figure.subplots()
axes.plot(month[~past], reading[~past], "x", color="#D55E00", markersize=4, label="held out")
recent = past & (month >= 156)
lb.plots.predictive_band(post, month[~past], position=month[~past], data=(month[recent], y[recent]), ax=axes)
axes.set(xlabel="month", ylabel="reading")
figure.savefig("forecast.png", dpi=130)
print("A forecast of the last two years is in forecast.png.")
