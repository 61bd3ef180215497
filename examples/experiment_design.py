"""Plan the next concentrations of an enzyme assay, so that its two constants are best determined."""

import numpy as np

import laplacebnn as lb


def michaelis_menten(concentration, top_rate, half_saturation):
    return top_rate * concentration / (half_saturation + concentration)


def measure(concentration):
    return michaelis_menten(concentration, 10.0, 4.0) + 0.2 * random.normal(size=len(concentration))


random = np.random.default_rng(0)
model = lb.curve(michaelis_menten, {"top_rate": 5.0, "half_saturation": 1.0})
pilot = np.array([1.0, 5.0, 10.0, 25.0, 50.0])
posterior = lb.fit(model, (pilot, measure(pilot)))

# The picks are distinct, so a concentration that may be repeated is offered several times.
candidates = np.repeat(np.linspace(0.5, 100, 200), 10)
planned = candidates[lb.select(posterior, candidates, 10)]
print("Measure next at:", np.sort(planned))

# These two fits hold the same noise level, so that they differ only in where they measured.
planned_std, even_std = (
    posterior.update((points, measure(points)), tune=None).parameters()["half_saturation"]["std"]
    for points in (planned, np.linspace(10, 100, 10))
)
print(f"The half-saturation's error is then {planned_std:.3f}, and {even_std:.3f} with evenly spaced points.")
