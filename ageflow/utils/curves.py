"""Training curves, which estimators record without depending on a logger."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_MAX_POINTS = 1000


class CurveRecorder:
    """Averages the curves of each name over all the problems that were fitted."""

    def __init__(self) -> None:
        # Per name and step: the sum of the finite values, and their count.
        self._totals: dict[tuple[str, int], list[float]] = defaultdict(lambda: [0.0, 0.0])

    def add(self, name: str, values: Tensor, steps: Sequence[int]) -> None:
        """Add `(..., E)` `values` at `E` `steps`, with one transfer from their device."""
        stride = -(-len(steps) // _MAX_POINTS)
        # The subsample ends on the last step.
        points = slice((len(steps) - 1) % stride, None, stride)
        values = values.detach().reshape(-1, len(steps))[:, points].double()
        finite = values.isfinite()
        totals = torch.stack([values.where(finite, 0).sum(0), finite.sum(0)], dim=1)
        for step, (total, count) in zip(steps[points], totals.tolist(), strict=True):
            self._totals[name, step][0] += total
            self._totals[name, step][1] += count

    def compute_means(self) -> dict[int, dict[str, float]]:
        """Return each curve's mean value, by step in increasing order and then by name."""
        means: dict[int, dict[str, float]] = defaultdict(dict)
        for (name, step), (total, count) in self._totals.items():
            if count:
                means[step][name] = total / count
        return dict(sorted(means.items()))


_RECORDER: ContextVar[CurveRecorder | None] = ContextVar("curve_recorder", default=None)


@contextmanager
def use_curve_recorder(recorder: CurveRecorder | None) -> Iterator[None]:
    """Send the curves that the block records to `recorder`, or discard them if it is `None`."""
    with _RECORDER.set(recorder):
        yield


def pause_curves() -> AbstractContextManager[None]:
    """Discard the curves of auxiliary fits, such as those for selection and calibration."""
    return use_curve_recorder(None)


def is_recording_curves() -> bool:
    """Return whether `record_curve` has an effect, so that a curve is worth computing."""
    return _RECORDER.get() is not None


def record_curve(name: str, values: Tensor, steps: Sequence[int] | None = None) -> None:
    """Record a curve for the run's loggers, if it has any.

    Args:
        name: The metric's name, such as `mlp/loss`.
        values: `(..., E)` values, whose leading axes are independent problems.
        steps: The `E` epoch indices. By default `0` to `E - 1`.
    """
    if (recorder := _RECORDER.get()) and values.numel():
        recorder.add(name, values, range(values.shape[-1]) if steps is None else steps)
