"""Loading timm's networks. timm is imported on first use, because that takes seconds."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from ageflow.errors import AgeflowError

# The commits that the documented results were measured with.
_DEFAULT_REVISIONS = {
    "vit_small_patch14_dinov2.lvd142m": "4610ca143709d58a633b6397a74412c2c3842454"
}
_WEIGHT_FILES = ("model.safetensors", "open_clip_model.safetensors")


class UnsupportedSizeError(AgeflowError):
    """A network fails, or ignores pixels, at an input size."""


def get_pretrained_config(name: str) -> Any:
    """Return timm's description of the pretrained network `name`, which must be one of its own."""
    import timm

    if name not in timm.list_pretrained():
        tagged = timm.list_pretrained(f"{name}.*") if isinstance(name, str) else []
        hint = f"; add a tag, as in {tagged[0]}" if tagged else ""
        raise AgeflowError(f"network {name!r} is not among timm.list_pretrained(){hint}")
    return timm.get_pretrained_cfg(name)


def download_weights(name: str, revision: str | None) -> tuple[Path, str]:
    """Fetch the safetensors file of `name` from the Hugging Face Hub, or from its cache.

    Args:
        name: One of `timm.list_pretrained()`.
        revision: A commit, branch or tag. None is the default commit, or else the latest.

    Returns:
        The file, and the commit that `revision` resolved to.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    config = get_pretrained_config(name)
    if not (repository := config.hf_hub_id):
        raise AgeflowError(f"network {name} has no weights on the Hugging Face Hub")
    revision = revision or _DEFAULT_REVISIONS.get(name)
    own_file = f"{Path(config.hf_hub_filename or 'model').stem}.safetensors"

    def is_cached(filename: str) -> bool:
        return isinstance(try_to_load_from_cache(repository, filename, revision=revision), str)

    # A cached file at a fixed commit needs no request, so it is tried first.
    for filename in sorted(dict.fromkeys([own_file, *_WEIGHT_FILES]), key=is_cached, reverse=True):
        try:
            path = Path(hf_hub_download(repository, filename, revision=revision))
        except Exception as error:  # The hub's errors share no base class.
            if isinstance(error, EntryNotFoundError) and not isinstance(
                error, LocalEntryNotFoundError
            ):
                continue
            raise AgeflowError(
                f"the weights of {repository} at revision {revision or 'main'} could not be "
                f"fetched from the Hugging Face Hub ({type(error).__name__}). Offline, set HF_HOME "
                "to a copy of a cache that has them"
            ) from error
        return path, path.parent.name
    raise AgeflowError(
        f"{repository} has no safetensors file, and its other formats can run code when loaded"
    )


def create_network(name: str, size: int, weights: dict[str, Tensor] | None = None) -> nn.Module:
    """Build the frozen network `name` for `size` pixels, with pretrained `weights` if given."""
    import timm

    config = get_pretrained_config(name)
    options: dict[str, Any] = {"num_classes": 0}
    if config.fixed_input_size and tuple(config.input_size[1:]) != (size, size):
        options["img_size"] = size
    if weights is not None:
        options |= {"pretrained": True, "pretrained_cfg_overlay": {"state_dict": weights}}
    try:
        with torch.random.fork_rng(devices=[]):
            network: nn.Module = timm.create_model(name, **options)
    except Exception as error:  # timm's architectures share no error type.
        raise UnsupportedSizeError(f"timm cannot build it ({_summarize_error(error)})") from error
    return network.eval().requires_grad_(False)


def load_pretrained_network(name: str, revision: str | None, size: int) -> nn.Module:
    """Build `name` with its pretrained weights. `pretrained_cfg["revision"]` is their commit.

    Only safetensors are read, into an architecture that timm defines, so no fetched code can run.
    """
    from safetensors.torch import load_file

    path, commit = download_weights(name, revision)
    network: Any = create_network(name, size, load_file(path))
    network.pretrained_cfg["revision"] = commit
    return cast(nn.Module, network)


@torch.no_grad()
def check_input_size(network: Any, size: int) -> None:
    """Raise `UnsupportedSizeError` unless `network` encodes all of a `size`-pixel RGB square."""

    def check_patches(convolution: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        side, patch_side = inputs[0].shape[-1], convolution.stride[-1]
        if side % patch_side:
            raise UnsupportedSizeError(
                f"patches of {patch_side} would drop {side % patch_side} of {side} columns"
            )

    hooks = [
        module.register_forward_pre_hook(check_patches)
        for module in network.modules()
        if type(module) is nn.Conv2d
        and module.kernel_size == module.stride != (1, 1)
        and module.padding == (0, 0)
    ]
    try:
        maps = network.forward_features(torch.zeros(1, 3, size, size))
        features = network.forward_head(maps, pre_logits=True)
    except UnsupportedSizeError:
        raise
    except Exception as error:
        raise UnsupportedSizeError(f"it fails with {_summarize_error(error)}") from error
    finally:
        for hook in hooks:
            hook.remove()
    if not (isinstance(maps, Tensor) and isinstance(features, Tensor) and features.ndim == 2):
        name = network.pretrained_cfg["architecture"]
        raise AgeflowError(
            f"network {name} is not supported: it gives several feature maps per image"
        )


def _summarize_error(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}"
