"""Registries that map the names in configs and model files to classes."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points
from typing import Any, override

from ageflow.errors import AgeflowError


class Registry[T](Mapping[str, Callable[..., T]]):
    """Factories of `T` by name, in alphabetical order.

    Args:
        package: A package whose modules are all imported at the first lookup, so that their
            `register` decorators run.
        entry_point_group: A group of entry points, each of which registers a class under its name.
    """

    def __init__(self, package: str | None = None, entry_point_group: str | None = None) -> None:
        self._package, self._entry_point_group = package, entry_point_group
        self._factories: dict[str, Callable[..., Any]] = {}

    def register[F: Callable[..., object]](self, name: str, *arguments: object) -> Callable[[F], F]:
        """Return a decorator that registers a class or a factory function.

        Args:
            name: The name in configs and model files.
            arguments: Leading positional arguments of the factory, which no config can change.
        """

        def add_factory(factory: F) -> F:
            self._factories[name] = partial(factory, *arguments) if arguments else factory
            return factory

        return add_factory

    def _discover_factories(self) -> dict[str, Callable[..., T]]:
        if self._package is not None:
            _import_submodules(self._package)
        return self._factories

    def _find_entry_points(self) -> dict[str, EntryPoint]:
        group = self._entry_point_group
        return {each.name: each for each in entry_points(group=group)} if group else {}

    @override
    def __getitem__(self, name: str) -> Callable[..., T]:
        if name not in (factories := self._discover_factories()):
            entry_point = self._find_entry_points()[name]
            try:
                factories[name] = entry_point.load()
            except (ImportError, AttributeError) as error:
                raise AgeflowError(
                    f"the entry point {name} = {entry_point.value} cannot be imported: {error}"
                ) from error
        return factories[name]

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._discover_factories(), *self._find_entry_points()}))

    @override
    def __len__(self) -> int:
        return sum(1 for _ in self)


@cache
def _import_submodules(package: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__):
        importlib.import_module(f"{package}.{module.name}")
