"""Errors that the user can correct, which the commands print without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class AgeflowError(ValueError):
    """Invalid input or configuration. The message names the file or key, and the cause."""


class DetectorError(Exception):
    """The detector's weights are unavailable. Unlike an invalid image, this aborts the job."""


class Terminated(SystemExit):
    """The process received SIGTERM. If this is not caught, the exit code is 143."""

    def __init__(self) -> None:
        super().__init__(143)


def escape_control_characters(text: str) -> str:
    """Replace the control characters in `text`, which a terminal would interpret, with escapes."""
    return "".join(
        char if char.isprintable() or char == "\t" else ascii(char)[1:-1] for char in text
    )


@contextmanager
def add_error_context(source: object) -> Iterator[None]:
    """Re-raise any `AgeflowError` or `OSError` as an `AgeflowError` prefixed with `source`."""
    try:
        yield
    except AgeflowError as error:
        raise AgeflowError(f"{source}: {error}") from error
    except OSError as error:
        raise AgeflowError(f"{source}: {error.strerror or error}") from error


class ErrorCollector:
    """A context manager that collects input errors, and raises them as one on exit.

    Args:
        advice: A line to append to the combined message.
    """

    def __init__(self, advice: str | None = None) -> None:
        self.messages: list[str] = []
        self.advice = advice

    def add(self, message: str) -> None:
        """Record the error `message`."""
        self.messages.append(message)

    @contextmanager
    def catch(self) -> Iterator[None]:
        """Record and suppress an `AgeflowError` that the block raises."""
        try:
            yield
        except AgeflowError as error:
            self.add(str(error))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is not None or not self.messages:
            return
        heading = [f"{len(self.messages)} problems:"] if len(self.messages) > 1 else []
        message = "\n  ".join([*heading, *self.messages])
        raise AgeflowError(f"{message}\n{self.advice}" if self.advice else message)
