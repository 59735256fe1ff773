"""Validators for config values, and construction of objects from config sections.

Each validator takes the key's `name` and its `value`, returns the value with its type narrowed,
and raises `AgeflowError` with both if the value is invalid.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

from ageflow.errors import AgeflowError

# A registered component's `name` and constructor arguments.
type Settings = dict[str, Any]


def validate_integer(name: str, value: object, *, minimum: int = 1, maximum: int = 10_000) -> int:
    """Require an integer in `[minimum, maximum]`."""
    if isinstance(value, bool) or not isinstance(value, int) or not minimum <= value <= maximum:
        raise AgeflowError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}")
    return value


def validate_positive(name: str, value: object, *, below: float = math.inf) -> float:
    """Require a number in `(0, below)`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise AgeflowError(f"{name} must be a number above 0{limit}, got {value!r}")
    return float(value)


def validate_non_negative(name: str, value: object, *, maximum: float) -> float:
    """Require a number in `[0, maximum]`."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= maximum:
        raise AgeflowError(f"{name} must be a number from 0 to {maximum:g}, got {value!r}")
    return float(value)


def validate_increasing(name: str, values: object, *, maximum: float) -> list[float]:
    """Require one number, or a strictly increasing list of numbers, in `[0, maximum]`."""
    items = values if isinstance(values, list | tuple) else [values]
    numbers = [validate_non_negative(name, value, maximum=maximum) for value in items]
    if numbers != sorted(set(numbers)):
        raise AgeflowError(f"{name} must be strictly increasing, like [10,20], got {values!r}")
    return numbers


def validate_boolean(name: str, value: object) -> bool:
    """Require `True` or `False`."""
    if not isinstance(value, bool):
        raise AgeflowError(f"{name} must be true or false, got {value!r}")
    return value


def validate_choice[T](name: str, value: object, options: Mapping[str, T]) -> T:
    """Require a key of `options`, and return `options[value]`."""
    if not isinstance(value, str) or value not in options:
        raise AgeflowError(f"{name} must be one of {', '.join(options)}, got {value!r}")
    return options[value]


def call_with_config[T](section: str, function: Callable[..., T], settings: Settings) -> T:
    """Return `function(**settings)`, with `section.` prefixed to the key in any `AgeflowError`."""
    declared = inspect.signature(function).parameters.values()
    parameters = {p.name: p for p in declared if p.kind not in {p.VAR_POSITIONAL, p.VAR_KEYWORD}}
    takes_any_key = any(p.kind is p.VAR_KEYWORD for p in declared)
    try:
        if not takes_any_key and (unknown_keys := settings.keys() - parameters.keys()):
            raise AgeflowError(f"{min(unknown_keys)} is not a setting here")
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in settings:
                raise AgeflowError(f"{name} is missing")
        return function(**settings)
    except AgeflowError as error:
        raise type(error)(f"{section}.{error}") from error


def build_component[T](
    section: str, settings: Settings, kinds: Mapping[str, Callable[..., T]]
) -> T:
    """Call the factory in `kinds` that `settings["name"]` selects, with the remaining settings.

    Unlike Hydra's `_target_`, this imports nothing, so it is safe on a model file's header.
    """
    if not isinstance(settings, dict):
        raise AgeflowError(f"{section} must be a group of settings, got {settings!r}")
    arguments = dict(settings)
    factory = validate_choice(f"{section}.name", arguments.pop("name", None), kinds)
    return call_with_config(section, factory, arguments)
