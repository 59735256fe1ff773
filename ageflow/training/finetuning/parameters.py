"""The tensors that fine-tuning trains, and their optimizer groups."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ageflow.config.tuning import TuningConfig
from ageflow.linalg.fitted_module import compute_trainable_scales
from ageflow.model.face_model import FaceModel


class Hyperparameters(NamedTuple):
    learning_rate: float
    weight_decay: float = 0.0


class TrainableTensors:
    """Turns the tensors of `model` that `config` selects into parameters that need gradients.

    Attributes:
        hyperparameters: Of each trainable tensor, by its qualified name.
    """

    def __init__(self, model: FaceModel, config: TuningConfig) -> None:
        self.model, rates = model, config.rates
        self.hyperparameters: dict[str, Hyperparameters] = {}
        components = {"age": "head", "gender": "head", "encoders": "subspaces"}
        for prefix, component in components.items():
            if rates[component] and (module := getattr(model, prefix)) is not None:
                for name, scale in compute_trainable_scales(module).items():
                    self.hyperparameters[f"{prefix}.{name}"] = Hyperparameters(
                        rates[component] * scale
                    )
        # A view depends only on a similarity fit to the landmarks, so it gains nothing from shifts.
        if rates["landmarks"] and model.uses_textures:
            reference = model.front_end.reference
            model.front_end.shifts = torch.zeros_like(reference)
            rate = rates["landmarks"] * float(reference.std())
            self.hyperparameters["front_end.shifts"] = Hyperparameters(rate)
        names = {parameter: name for name, parameter in model.named_parameters()}
        unfreeze_networks(model, config)
        for network in _list_trained_networks(model, config):
            for group in _group_network_parameters(network, config):
                values = Hyperparameters(
                    rates["backbone"] * group["lr_scale"], group["weight_decay"]
                )
                self.hyperparameters |= {names[each]: values for each in group["params"]}
        self._buffer_names = self.hyperparameters.keys() - names.values()
        for name in sorted(self._buffer_names):
            owner, attribute = self._locate_tensor(name)
            setattr(owner, attribute, nn.Parameter(getattr(owner, attribute).detach().clone()))
        for name in self.hyperparameters:
            model.get_parameter(name).requires_grad_()  # A fitted custom estimator is frozen.

    def create_optimizer_groups(self) -> list[dict[str, Any]]:
        """Return AdamW's parameter groups."""
        groups = defaultdict(list)
        for name, hyperparameters in self.hyperparameters.items():
            groups[hyperparameters].append(self.model.get_parameter(name))
        return [
            {"params": parameters, "lr": rate, "weight_decay": decay}
            for (rate, decay), parameters in groups.items()
        ]

    def freeze_tensors(self) -> None:
        """Turn the parameters that were buffers into buffers again, and freeze the networks."""
        for name in sorted(self._buffer_names):
            owner, attribute = self._locate_tensor(name)
            tensor = getattr(owner, attribute).detach()
            delattr(owner, attribute)
            owner.register_buffer(attribute, tensor)
        self.model.zero_grad()
        self.model.requires_grad_(False)

    def _locate_tensor(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self.model.get_submodule(owner), attribute


def unfreeze_networks(model: FaceModel, config: TuningConfig) -> None:
    """Make the features' networks need gradients, except for their first `frozen_share` layers."""
    network: Any
    for network in _list_trained_networks(model, config):
        network.requires_grad_()
        if config.frozen_share and hasattr(network, "group_matcher"):
            from timm.models import group_parameters

            # The first group is the stem and the last is the head.
            layers = group_parameters(network, network.group_matcher(coarse=False))
            for index, names in layers.items():
                is_frozen = index <= config.frozen_share * (len(layers) - 2)
                for name in names:
                    network.get_parameter(name).requires_grad_(not is_frozen)


def list_trained_batch_norms(model: FaceModel, config: TuningConfig) -> list[_BatchNorm]:
    """Return the batch norms whose statistics are updated, after `unfreeze_networks`."""
    return [
        layer
        for network in _list_trained_networks(model, config)
        for layer in network.modules()
        if config.batch_norm
        and isinstance(layer, _BatchNorm)
        and any(parameter.requires_grad for parameter in layer.parameters())
    ]


def _list_trained_networks(model: FaceModel, config: TuningConfig) -> list[nn.Module]:
    networks = [feature.get_network() for feature in model.get_feature_extractors()]
    return [each for each in networks if each is not None and config.rates["backbone"]]


def _group_network_parameters(network: Any, config: TuningConfig) -> list[dict[str, Any]]:
    from timm.optim import param_groups_layer_decay  # type: ignore[attr-defined]

    groups: list[dict[str, Any]] = param_groups_layer_decay(
        network,
        config.weight_decay,
        network.no_weight_decay() if hasattr(network, "no_weight_decay") else (),
        layer_decay=config.layer_decay,
    )
    return groups
