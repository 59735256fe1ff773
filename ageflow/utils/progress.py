"""Progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress


@contextmanager
def show_progress(
    description: str, total: int | None, *, shown: bool = True
) -> Iterator[Callable[..., None]]:
    """Show a progress bar on standard error, if that is a terminal.

    Args:
        description: The title of the bar.
        total: The number of steps, or None if it is unknown.
        shown: False hides the bar.

    Yields:
        A function that advances the bar by its argument, 1 by default.
    """
    console = Console(stderr=True)
    # Standard output may be a pipe of results, which must not be diverted to the terminal.
    with Progress(
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal),
    ) as progress:
        yield partial(progress.advance, progress.add_task(description, total=total))
