"""Users' own `nn.Module` classes: building them from settings, and restoring their state."""

import pkgutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ageflow.config.validation import Settings, build_component, call_with_config
from ageflow.errors import AgeflowError
from ageflow.registry import Registry

# True allows every module. A name allows that module and its submodules.
type AllowImport = bool | str | Sequence[str]


def build_module(section: str, settings: Settings, registry: Registry[nn.Module]) -> nn.Module:
    """Call the class that `_target_` imports, or else the one registered as `name`.

    Settings from a model file must pass `check_import` first.

    Args:
        section: The settings' key in the config, for error messages.
        settings: `_target_` or `name`, and the class's keyword arguments.
        registry: The classes that `name` can select.
    """
    arguments = dict(settings)
    target = arguments.pop("_target_", None)
    if target is None and arguments.get("name") != "custom":
        return build_component(section, arguments, registry)
    if not isinstance(target, str):
        raise AgeflowError(
            f"{section}._target_ must name a class, such as my_package.MyModule, got {target!r}"
        )
    arguments.pop("name", None)
    try:
        module_class = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise AgeflowError(
            f"{section}._target_={target} cannot be imported ({error}): check the name, and "
            "install its package or add its directory to PYTHONPATH"
        ) from error
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        raise AgeflowError(f"{section}._target_={target} is not a subclass of torch.nn.Module")
    return call_with_config(section, module_class, arguments)


def check_import(
    settings: Settings, registry: Registry[nn.Module], allow_import: AllowImport
) -> None:
    """Refuse a model file's `settings` unless their `_target_` is registered or allowed."""
    if (target := settings.get("_target_")) is None or allow_import is True:
        return
    module_name, _, class_name = str(target).replace(":", ".").rpartition(".")
    allowed: Iterable[str] = [allow_import] if isinstance(allow_import, str) else allow_import or []
    if any(f"{module_name}.{class_name}.".startswith(f"{name}.") for name in allowed):
        return
    factories = list(registry.values())
    # This looks only in a module that is already imported, and triggers no lazy attribute.
    if getattr(sys.modules.get(module_name), "__dict__", {}).get(class_name) not in factories:
        raise AgeflowError(
            f"needs the class {target}, which is not registered, and importing it runs its code. "
            f"If you trust it, pass --allow-import {module_name}, or allow_import={module_name!r} "
            "in Python"
        )


def register_tensor_attributes(module: nn.Module) -> None:
    """Turn plain tensor attributes into buffers, so that they are moved, saved and exported."""
    for owner in module.modules():
        for name, value in list(vars(owner).items()):
            if isinstance(value, Tensor):
                delattr(owner, name)
                owner.register_buffer(name, value.detach())


def resize_state(
    module: nn.Module, state_dict: Mapping[str, Tensor], prefix: str, device: torch.device
) -> None:
    """Give an unfitted `module` the tensors that `state_dict` has under `prefix`, uninitialized."""
    for key, stored in state_dict.items():
        if not key.startswith(prefix):
            continue
        owner_name, _, name = key.removeprefix(prefix).rpartition(".")
        # A key that fits no tensor is left for `load_state_dict` to report.
        with suppress(AttributeError, KeyError):
            owner = module.get_submodule(owner_name)
            current, tensor = getattr(owner, name, None), torch.empty_like(stored, device=device)
            if isinstance(current, nn.Parameter):
                if not is_lazy(current):
                    current.data = tensor
            elif current is None or isinstance(current, Tensor):
                if hasattr(owner, name):
                    delattr(owner, name)
                owner.register_buffer(name, tensor)
