"""The epoch loop of the MLP and the SOM, whose steps are too small to keep a GPU busy."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

type Step = Callable[..., Tensor | None]


def run_epochs(
    run_step: Step, schedule: Iterable[tuple[Tensor, ...]], state: Tensor, loss_count: int
) -> Tensor:
    """Call `run_step` once per epoch, with no synchronization. On CUDA, replay it as a graph.

    Args:
        run_step: Updates `state` in place, and returns `(M,)` losses unless `loss_count` is 0. It
            must launch the same kernels at each call, and read nothing back to the host.
        schedule: Each epoch's arguments of `run_step`, on the device of `state`.
        state: `(M, ...)`.
        loss_count: The number of epochs, or 0 to record no losses.

    Returns:
        `(M, loss_count)` losses, on the device of `state`.
    """
    losses = state.new_empty(loss_count, len(state))
    if state.is_cuda:
        results = _replay_cuda_graph(run_step, iter(schedule), state.device)
    else:
        results = (run_step(*arguments) for arguments in schedule)
    for epoch, loss in enumerate(results):
        if loss is not None:
            losses[epoch] = loss
    return losses.T


def _replay_cuda_graph(
    run_step: Step, schedule: Iterator[tuple[Tensor, ...]], device: torch.device
) -> Iterator[Tensor | None]:
    """Yield each step's result, which the next step overwrites."""
    if (first_arguments := next(schedule, None)) is None:
        return
    static_arguments = [argument.clone() for argument in first_arguments]
    with torch.cuda.device(device):
        stream, graph = _get_capture_stream(device), torch.cuda.CUDAGraph()
        # The first step runs eagerly on the capture stream, which initializes cuBLAS there.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first_loss = run_step(*static_arguments)
        torch.cuda.current_stream().wait_stream(stream)
        yield first_loss
        # Capturing executes nothing. Other threads, such as the loaders', may use CUDA meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            static_loss = run_step(*static_arguments)
        for arguments in schedule:
            for static_argument, argument in zip(static_arguments, arguments, strict=True):
                static_argument.copy_(argument)
            graph.replay()
            yield static_loss


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per device, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)
