"""Full-batch gradient descent with momentum for `M` small networks at once.

A network has `(H, K + 1)` hidden weights, biases last, and `(1 + H,)` output weights, bias first.
"""

from itertools import repeat

import torch
from torch import Tensor
from torch.nn.functional import pad

from ageflow.estimators.epochs import run_epochs

# BLAS is almost twice as fast when the inputs fill whole vector registers.
_SIMD_WIDTH = 8


def initialize_weights(seeds: Tensor, unit_count: int, input_count: int) -> tuple[Tensor, Tensor]:
    """Return small uniform hidden and output weights for `(M,)` seeds. Outputs start near 0.5."""
    distinct_seeds, indices = seeds.unique(return_inverse=True)
    generators = [torch.Generator().manual_seed(int(seed)) for seed in distinct_seeds.tolist()]
    noise = torch.stack([torch.rand(unit_count, input_count + 2, generator=g) for g in generators])
    noise = 2 * noise.to(seeds.device)[indices] - 1
    output = pad(noise[..., -1] / (2 * unit_count**0.5), (1, 0), value=0.5)
    return noise[..., :-1] / input_count**0.5, output


def train_networks(
    hidden: Tensor,
    output: Tensor,
    samples: Tensor,
    mask: Tensor,
    settings: Tensor,
    epochs: int,
    *,
    record_loss: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Train the networks.

    Gradients are explicit, since autograd would spend longer on its graph than on the products.

    Args:
        hidden: `(M, H, K + 1)` initial weights.
        output: `(M, 1 + H)` initial weights.
        samples: `(M, n, K + 2)` the inputs, a 1 and the target; zero outside `mask`.
        mask: `(M, n)`.
        settings: `(M, 3)` learning rate, momentum and weight decay.
        epochs: The number of steps.
        record_loss: Whether to compute the loss curves.

    Returns:
        The hidden weights, the output weights (NaN if a network diverges), and the mean squared
        error before each step: `(M, epochs)`, or `(M, 0)` without `record_loss`.
    """
    unit_count, width = hidden.shape[1:]
    inputs = pad(samples[..., :-1], (0, -width % _SIMD_WIDTH)).contiguous()
    hidden = pad(hidden, (0, -width % _SIMD_WIDTH))
    targets = samples[..., -1].unsqueeze(1).contiguous()
    learning_rate, momentum, weight_decay = settings.float().split(1, dim=1)
    sample_counts = mask.sum(dim=-1, keepdim=True)
    sample_weights = (mask / sample_counts.clamp(min=1)).unsqueeze(1)

    def split_layers(flat: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first, bias, second = flat.split([hidden[0].numel(), 1, unit_count], dim=1)
        return first.view_as(hidden), bias.unsqueeze(1), second.unsqueeze(1)

    # All weights of a network are in one row, so that one operation updates every network.
    weights = torch.cat([hidden.flatten(1), output], dim=1)
    gradient, velocity = torch.empty_like(weights), torch.zeros_like(weights)
    first, bias, second = split_layers(weights)
    d_first, d_bias, d_second = split_layers(gradient)
    decay = (weight_decay / sample_counts).where(sample_counts > 0, 0).expand_as(weights).clone()
    split_layers(decay)[0][..., width - 1] = split_layers(decay)[1][...] = 0

    # tanh(z) is 2 * sigmoid(2 * z) - 1, and torch's sigmoid is three times as fast.
    doubled, quadrupled = 2 * inputs.mT.contiguous(), 4 * inputs
    sigmoids = inputs.new_empty(len(inputs), unit_count, inputs.shape[1])

    def compute_errors() -> Tensor:
        torch.bmm(first, doubled, out=sigmoids).sigmoid_()
        shift = bias - second.sum(dim=-1, keepdim=True)
        return torch.add(shift - targets, torch.bmm(second, sigmoids), alpha=2)

    def compute_loss() -> Tensor:
        return (compute_errors().square() * sample_weights).sum(dim=-1)

    def run_step() -> Tensor | None:
        errors = compute_errors()
        d_output = errors * sample_weights if record_loss else errors.mul_(sample_weights)
        torch.sum(d_output, dim=-1, keepdim=True, out=d_bias)
        torch.add(-d_bias, torch.bmm(d_output, sigmoids.mT), alpha=2, out=d_second)
        torch.ops.aten.sigmoid_backward.grad_input(d_output, sigmoids, grad_input=sigmoids)
        torch.mul(torch.bmm(sigmoids, quadrupled), second.mT, out=d_first)
        velocity.mul_(momentum).addcmul_(gradient.addcmul_(decay, weights), learning_rate)
        weights.sub_(velocity)
        return (d_output * errors).sum(dim=(1, 2)) if record_loss else None

    initial_loss = compute_loss()
    losses = run_epochs(run_step, repeat((), epochs), weights, epochs * record_loss)
    stable = compute_loss() <= 1.01 * initial_loss
    return first[..., :width], weights[:, -1 - unit_count :].where(stable, torch.nan), losses
