"""Training a VAE: the annealed ELBO, and early stopping on held-out rows."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from laplacebnn.core.random import seeded
from laplacebnn.variational.autoencoder import Autoencoder
from laplacebnn.variational.training import Run, Schedule, train, with_gradient
from laplacebnn.variational.unlabelled import HOLD_OUT_EVERY, Rows

#: The weight of the KL term rises from 0 to 1 over this many steps, or over a fifth of a shorter fixed run.
ANNEALING_STEPS = 300
#: Early stopping waits at least this many steps for a better held-out ELBO.
PATIENCE = 500
#: A smaller rise in the held-out ELBO, in nats per row, is no improvement.
MIN_IMPROVEMENT = 0.002


@dataclass
class _EarlyStopping:
    """Tracks the ELBO on held-out rows, and remembers the weights that did best."""

    network: Autoencoder
    held_out: Tensor
    batch_size: int
    stalled: bool = False

    def __post_init__(self) -> None:
        self._remember_best(self._held_out_elbo(), step=0)

    def _remember_best(self, elbo: Tensor, step: int) -> None:
        self._best_elbo = elbo
        self._best_step = step
        self._best_state = {name: value.clone() for name, value in self.network.state_dict().items()}

    @torch.no_grad()
    def _held_out_elbo(self) -> Tensor:
        """Return the ELBO of each held-out row. The noise is the same on every call, so comparisons are paired."""
        network = self.network.eval()
        samples = math.ceil(1000 / len(self.held_out))  # at least 1,000 over all the rows
        with seeded(0, network.centre.device):
            batches = self.held_out.split(self.batch_size)
            elbo = torch.cat([network.elbo(x.to(network.centre), samples, self.batch_size) for x in batches])
        network.train()
        return elbo.where(elbo.isfinite(), -1e18).double()  # so that differences stay defined

    def update(self, step: int) -> None:
        """Score the current weights, and set `stalled` once they have not improved for long enough."""
        elbo = self._held_out_elbo()
        steps_waited = step - max(self._best_step, ANNEALING_STEPS)
        if (elbo - self._best_elbo).mean() > MIN_IMPROVEMENT:
            self._remember_best(elbo, step)
        elif not self.stalled and steps_waited >= max(PATIENCE, step // 3):
            self.stalled = True
            self.restore_best()

    def restore_best(self) -> None:
        """Load the best weights, if they beat the current ones by more than a standard error."""
        advantage = self._best_elbo - self._held_out_elbo()
        if advantage.mean() > advantage.std(correction=0) / len(advantage) ** 0.5:
            self.network.load_state_dict(self._best_state)


def train_autoencoder(
    network: Autoencoder, rows: Rows, batch_size: int, steps: int | None, learning_rate: float | None, progress: bool
) -> Run:
    """Maximise the ELBO in place: for `steps` steps on all the rows, or without `steps`, by early stopping."""
    n_rows = network.standardise(rows.checked(batch_size, network.centre, network.binary))
    if steps is None and n_rows < HOLD_OUT_EVERY:
        raise ValueError(f"x has {n_rows} rows, too few to hold any out. Pass at least {HOLD_OUT_EVERY}, or set steps.")
    batches, held_out = rows.split(n_rows, batch_size, hold=steps is None)
    annealing_steps = ANNEALING_STEPS if steps is None else min(ANNEALING_STEPS, steps / 5)

    def objective(step: int) -> Tensor:
        x = next(batches).to(network.centre)
        log_likelihoods, log_ratios = network.elbo_terms(x, network.posterior(x), samples=1)
        log_likelihood = log_likelihoods.mean()
        negative_kl = log_ratios.mean()
        elbo = log_likelihood + negative_kl
        if step >= annealing_steps:
            return elbo
        # Only the gradient is annealed, so the history records the true ELBO.
        return with_gradient(elbo, log_likelihood + step / annealing_steps * negative_kl)

    network.train()
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    groups = [(trainable, 1.0)]
    rate = learning_rate or 0.003
    if held_out is None:
        schedule = Schedule(rate=rate, steps=steps, warmup=int(annealing_steps))
        run = train("VAE", groups, objective, schedule, progress)
    else:
        early_stopping = _EarlyStopping(network, held_out, batch_size)
        # The rate starts to decay when the held-out ELBO stalls, whatever the training ELBO does.
        schedule = Schedule(rate=rate, cooling=PATIENCE, is_done=lambda: early_stopping.stalled)
        run = train("VAE", groups, objective, schedule, progress, early_stopping.update)
        early_stopping.restore_best()
    network.zero_grad()
    return run
