"""Predicting rows that a posterior has not seen, or its training rows as if each had been left out."""

from collections.abc import Iterable, Iterator

from laplacebnn.calibration.fitting import HeldOut
from laplacebnn.data.batch import Batch
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.mixture import Mixture
from laplacebnn.prediction.route import Route

#: The linearised classifier is underconfident on its training rows, and separable rows would push on for ever.
TRAINING_TEMPERATURES = (1.0, 3.0)


def predict_rows(
    fitted: Linearised | Mixture,
    batches: Iterable[Batch],
    route: Route,
    leave_out: bool = False,
    all_copies: bool = False,
) -> Iterator[HeldOut]:
    """Yield the predictions of all the rows in their order, with their targets, in parts that fit the memory.

    Parameters
    ----------
    batches : iterable of Batch
        Of any size, and ready for the network.
    leave_out, all_copies : bool
        Whether they are training rows, to be predicted by `Linearised.held_out`, and its option.
    """
    step = route.batch_rows
    for batch in batches:
        parts = (batch.take(slice(start, start + step)) for start in range(0, len(batch.y), step))
        for part in [batch] if route.network.rows_interact else parts:
            mixture = fitted.held_out(part, route, all_copies) if leave_out else fitted.outputs(part.x, route)
            yield HeldOut(mixture, part.y)
