"""Kohonen's batch training of `M` square maps at once, and their refinement by soft LVQ.

A map of side `S` has `U = S * S` units, in row-major order. Samples are `(M, n, K + 1)`: centered,
of total variance near 1, and followed by a 1. Padding samples are all zero.
"""

from itertools import chain, repeat

import torch
from torch import Tensor
from torch.nn.functional import pad

from ageflow.estimators.epochs import run_epochs
from ageflow.linalg.batched import get_working_set_size

_FINAL_SIGMA = 0.5
# Distant weights stay normal floats, which are fast, and give every unit a mean to move to.
_MIN_EXPONENT = -30.0
_LVQ_RATE = 0.5


def compute_similarities(vectors: Tensor, units: Tensor) -> Tensor:
    """Return `(..., B, U)` negative squared distances, up to a constant for each vector."""
    return vectors @ (2 * units).transpose(-1, -2) - units.square().sum(dim=-1).unsqueeze(-2)


def find_best_matching_units(samples: Tensor, units: Tensor) -> Tensor:
    """Return the `(M, n)` indices of the samples' nearest `(M, U, K)` units."""
    planes = torch.cat([units, units.square().sum(dim=-1, keepdim=True) / -2], dim=-1).mT
    chunks = samples.split(max(get_working_set_size(units) // planes[:, 0].numel(), 1), dim=1)
    if samples.is_cpu:
        # NumPy's argmax is vectorized, and several times as fast as torch's.
        indices = [torch.from_numpy(chunk.bmm(planes).numpy().argmax(-1)) for chunk in chunks]
    else:
        indices = [chunk.bmm(planes).argmax(dim=-1) for chunk in chunks]
    return torch.cat(indices, dim=1)


def compute_neighborhood(side: int, sigmas: Tensor) -> Tensor:
    """Return `(..., S, S)` Gaussian weights between a map's rows or columns, for `(...)` sigmas."""
    steps = torch.arange(side, dtype=sigmas.dtype, device=sigmas.device)
    exponents = (steps - steps[:, None]).square() / (-2 * sigmas[..., None, None].square())
    return exponents.clamp(min=_MIN_EXPONENT).exp()


def sum_over_neighborhoods(values: Tensor, unit_indices: Tensor, neighborhood: Tensor) -> Tensor:
    """Return `(M, U, D)` sums of `(M, n, D)` values, weighted by their units' distance on the map.

    A Gaussian on a square grid is separable into one along rows and one along columns.
    """
    (map_count, _, depth), side = values.shape, len(neighborhood)
    sums = values.new_zeros(map_count, side * side, depth)
    sums.scatter_add_(1, unit_indices.unsqueeze(-1).expand_as(values), values)
    sums = neighborhood @ sums.view(map_count, side, side * depth)
    return (neighborhood @ sums.view(map_count, side, side, depth)).flatten(1, 2)


def train_maps(
    samples: Tensor, side: int, epochs: int, learning_rate: float, *, record_loss: bool = False
) -> tuple[Tensor, Tensor]:
    """Train the maps, while sigma decays geometrically from `side`, and the rate to half.

    Returns:
        The `(M, U, K)` units, and the mean squared distance to the best matching unit before each
        update: `(M, epochs)`, or `(M, 0)` without `record_loss`.
    """
    vectors, mask = samples[..., :-1], samples[..., -1:]
    units = _initialize_units(vectors, side)

    def run_step(neighborhood: Tensor, rate: Tensor) -> Tensor | None:
        unit_indices, loss = find_best_matching_units(samples, units), None
        if record_loss:
            nearest = units.gather(1, unit_indices.unsqueeze(-1).expand_as(vectors))
            loss = nearest.sub_(vectors).mul_(mask).square_().sum(dim=(1, 2))
        sums = sum_over_neighborhoods(samples, unit_indices, neighborhood)
        units.lerp_(sums[..., :-1] / sums[..., -1:].clamp(min=1e-35), rate)
        return loss

    progress = torch.linspace(0, 1, epochs)
    sigmas = (side * (_FINAL_SIGMA / side) ** progress).to(samples)
    rates = (learning_rate * (1 - progress / 2)).to(samples)
    neighborhoods = chain.from_iterable(compute_neighborhood(side, s) for s in sigmas.split(256))
    schedule = zip(neighborhoods, rates, strict=True)
    losses = run_epochs(run_step, schedule, units, epochs * record_loss)
    return units, losses / mask.sum(dim=1)


def _initialize_units(vectors: Tensor, side: int) -> Tensor:
    """Return a grid on the two leading principal axes, which is ordered and needs no seed."""
    axes = torch.linalg.eigh((vectors.mT @ vectors).double()).eigenvectors[..., -2:].mT.float()
    axes *= axes.gather(-1, axes.abs().argmax(dim=-1, keepdim=True)).sign()
    steps = torch.linspace(-0.5, 0.5, side).to(vectors)
    return torch.cartesian_prod(steps, steps) @ pad(axes, (0, 0, 2 - axes.shape[-2], 0))


def refine_units(
    units: Tensor,
    samples: Tensor,
    costs: Tensor,
    temperature: float,
    epochs: int,
    *,
    record_loss: bool = False,
) -> tuple[Tensor, Tensor]:
    """Minimize the expected `(M, n, U)` cost of each sample's soft assignment to a unit.

    A unit moves toward the samples for which its cost is below the expected one, and away from
    the others.

    Returns:
        The `(M, U, K)` units, and the mean expected cost before each update: `(M, epochs)`, or
        `(M, 0)` without `record_loss`.
    """
    units, vectors, mask = units.clone(), samples[..., :-1], samples[..., -1:]

    def run_step() -> Tensor | None:
        assignments = (compute_similarities(vectors, units) / temperature).softmax(-1).mul_(mask)
        weighted_costs = assignments * costs
        expected_costs = weighted_costs.sum(dim=-1, keepdim=True)
        sums = torch.addcmul(weighted_costs, assignments, expected_costs, value=-1).mT @ samples
        # Dividing by the cost near each unit makes the step short and scale-free.
        local_costs = weighted_costs.sum(dim=1).unsqueeze(-1) + assignments.mT @ expected_costs
        local_costs += local_costs.mean(dim=1, keepdim=True) + 1e-9
        units.sub_(_LVQ_RATE * (sums[..., :-1] - sums[..., -1:] * units) / local_costs)
        return expected_costs.sum(dim=(1, 2)) if record_loss else None

    losses = run_epochs(run_step, repeat((), epochs), units, epochs * record_loss)
    return units, losses / mask.sum(dim=1)
