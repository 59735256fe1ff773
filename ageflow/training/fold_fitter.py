"""Fitting encoders and estimators on a batch of folds, with shared stages computed once."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ageflow.appearance.encoder import Encoder
from ageflow.appearance.front_end import ShapeTexture
from ageflow.appearance.model import AppearanceModel
from ageflow.data.faces import Label
from ageflow.data.splits import encode_subject_ids
from ageflow.errors import add_error_context
from ageflow.estimators.base import Estimator
from ageflow.model.spec import PipelineSpec
from ageflow.training.data_module import FaceDataModule
from ageflow.training.folds import Folds, mask_unlabeled
from ageflow.training.kernel_folds import can_share_kernels, iterate_fold_kernels
from ageflow.utils.cache import Tensors

# Memory bounds: estimators times photos in one fit, elements in the axes that are fitted to
# quantized textures at once, and photos in one forward pass.
_MAX_FIT_SIZE = 300_000
_MAX_AXES_SIZE = 2**25
_FORWARD_BATCH_SIZE = 4096


class FoldOutputs(NamedTuple):
    """What the fits on `p` folds give for all `N` photos. Grid axes, if any, come first."""

    fold_indices: Tensor  # (p,)
    estimates: Tensor  # (..., p, N)
    details: Tensors  # (..., p, N) each, from `Estimator.compute_details`
    held_out: Tensor | None  # (..., p, N) out-of-fold estimates, if a closed form gives them
    encoder: Encoder
    estimator: Estimator | None = None  # None for fits that were solved from shared kernels
    codes: Tensor | None = None  # The estimator's input.


class FoldFitter:
    """Fits pipelines on `folds`, and runs each fit on every photo.

    Args:
        data: A data module after `setup`.
        folds: The training sets.
        specs: Every pipeline that `fit` will be given. They share shape and texture subspaces.
        standalone: There is one fold, and its modules must work on new photos: they get no fold
            axis, and their subspaces are fitted in pixel coordinates.
    """

    def __init__(
        self,
        data: FaceDataModule,
        folds: Folds,
        specs: Sequence[PipelineSpec],
        *,
        standalone: bool = False,
    ) -> None:
        self.data, self.folds, self.standalone = data, folds, standalone
        self._specs = specs
        self._train_mask = folds.train_mask[0 if standalone else slice(None)] & data.sample_mask
        self._subject_ids = encode_subject_ids(data.subjects)
        self._max_components = {
            name: max(spec.appearance.get(name, 0) for spec in specs)
            for name in ("shape_components", "texture_components")
        }
        self._part_scores: dict[tuple[str, Label | None], ShapeTexture] = {}
        self._last_encoding: tuple[object, Encoder, Tensor] | None = None
        self._last_kernel_fits: tuple[object, dict[Label, Tensor]] = None, {}

    def fit(
        self, spec: PipelineSpec, fold_indices: Tensor, grid: Mapping[str, list[float]]
    ) -> Iterator[FoldOutputs]:
        """Fit `spec` on the folds at `fold_indices`, as many at a time as the memory bound allows.

        Args:
            spec: The pipeline.
            fold_indices: `(p,)` indices into `folds`.
            grid: Values to try for batchable hyperparameters. Each name adds a leading axis.
        """
        with add_error_context(f"learning {spec.label}"):
            targets = self.data.labels[spec.label]
            sample_mask = mask_unlabeled(self._train_mask, targets)
            if not self.standalone and can_share_kernels(spec, len(targets)):
                yield self._fit_kernel_ridge(spec, fold_indices, sample_mask)
                return
            encoder, codes = self._fit_encoder(spec)
            axes = {
                name: codes.new_tensor(values).view(-1, *[1] * (len(grid) - axis))
                for axis, (name, values) in enumerate(grid.items())
            }
            fit_size = spec.build_estimator().count_base_estimators() * len(targets)
            fit_size *= math.prod(map(len, grid.values()))
            for indices in fold_indices.split(max(_MAX_FIT_SIZE // fit_size, 1)):
                estimator = spec.build_estimator().set_groups(self._subject_ids)
                fold_codes, fold_mask = codes, sample_mask
                if not self.standalone:
                    seeds = (spec.estimator | axes).get("seed", 0) + self.folds.repeats[indices]
                    estimator.set_batched_hyperparameters(**axes | {"seed": seeds})
                    fold_codes = codes[indices]
                    fold_mask = sample_mask[indices].view(*[1] * len(grid), len(indices), -1)
                estimator.fit(fold_codes, targets, fold_mask)
                outputs = _run_estimator(estimator, fold_codes)
                # A supervised encoder has seen the labels that the estimator holds out.
                held_out = None if encoder.supervised else estimator.held_out
                yield FoldOutputs(
                    indices,
                    outputs.pop("estimates"),
                    outputs,
                    None if held_out is None else torch.atleast_2d(held_out),
                    encoder,
                    estimator,
                    fold_codes,
                )

    def _fit_kernel_ridge(self, spec: PipelineSpec, indices: Tensor, mask: Tensor) -> FoldOutputs:
        """Fit `spec`, and with the same decompositions any label of the same codes and photos."""
        encoder, labels = spec.build_encoder(), self.data.labels
        key = spec.encoding, indices.tolist()
        if self._last_kernel_fits[0] != key or spec.label not in self._last_kernel_fits[1]:
            fits: dict[Label, list[Tensor]] = {
                other.label: []
                for other in self._specs
                if other.encoding == spec.encoding
                and (other.label == spec.label or not encoder.supervised)
                and labels[other.label].isnan().equal(labels[spec.label].isnan())
                and can_share_kernels(other, mask.shape[1])
            }
            targets, encoder_mask = self._get_encoder_targets(encoder, spec.label)
            codes = self._fit_appearance(encoder.appearance, spec, targets, encoder_mask)
            codes = None if codes is None else codes[indices]
            for kernels in iterate_fold_kernels(
                encoder, codes, self.data.extras, targets, encoder_mask[indices], mask[indices]
            ):
                for label, batches in fits.items():
                    outputs = kernels.predict(labels[label], self._subject_ids, ages=label == "age")
                    batches.append(torch.stack(outputs))
            self._last_kernel_fits = key, {k: torch.cat(v, dim=1) for k, v in fits.items()}
        estimates, held_out = self._last_kernel_fits[1][spec.label]
        return FoldOutputs(
            indices, estimates, {}, None if encoder.supervised else held_out, encoder
        )

    def _get_encoder_targets(self, encoder: Encoder, label: Label) -> tuple[Tensor | None, Tensor]:
        """Return the targets and the sample mask that `encoder` is fitted on."""
        if not encoder.supervised:
            return None, self._train_mask
        return self.data.labels[label], mask_unlabeled(self._train_mask, self.data.labels[label])

    def _fit_encoder(self, spec: PipelineSpec) -> tuple[Encoder, Tensor]:
        """Return the fitted encoder and its `(P, N, K)` codes, which consecutive specs share."""
        encoder = spec.build_encoder()
        key = spec.encoding, spec.label if encoder.supervised else None
        if self._last_encoding is None or self._last_encoding[0] != key:
            targets, sample_mask = self._get_encoder_targets(encoder, spec.label)
            codes = self._fit_appearance(encoder.appearance, spec, targets, sample_mask)
            codes = encoder.fit_blocks(codes, self.data.extras, targets, sample_mask)
            self._last_encoding = key, encoder, codes
        return self._last_encoding[1:]

    def _fit_appearance(
        self,
        model: AppearanceModel | None,
        spec: PipelineSpec,
        targets: Tensor | None,
        mask: Tensor,
    ) -> Tensor | None:
        if model is None:
            return None
        if self.standalone:
            state = self.data.get_or_compute(
                ["appearance", spec.appearance, targets, mask],
                lambda: model.fit(self.data.features, targets, mask).state_dict(),
            )
            model.load_state_dict(state, assign=True)
            codes: Tensor = model(self.data.features)
            return codes
        key = spec.appearance["name"], spec.label if targets is not None else None
        if key not in self._part_scores:
            # Components are nested, so the largest model's scores serve every smaller one.
            largest = replace(spec, appearance=spec.appearance | self._max_components)
            scores = self.data.get_or_compute(
                ["part scores", key, self._max_components, targets, mask],
                lambda: self._fit_parts(largest, targets, mask),
            )
            self._part_scores[key] = ShapeTexture(**scores)
        return model.fit_combined(self._part_scores[key], targets, mask)

    def _fit_parts(self, spec: PipelineSpec, targets: Tensor | None, mask: Tensor) -> Tensors:
        features, model = self.data.compact_features, spec.build_appearance()
        assert model is not None
        if isinstance(features.textures, Tensor):
            return model.fit_parts(features, targets, mask)._asdict()
        axes_size = model.texture.components * features.textures.shape[1]
        masks = mask.split(max(_MAX_AXES_SIZE // axes_size, 1))
        return _concatenate_batches(
            [model.fit_parts(features, targets, m)._asdict() for m in masks], 0
        )


def _run_estimator(estimator: Estimator, codes: Tensor) -> Tensors:
    batches = codes.split(_FORWARD_BATCH_SIZE, dim=-2)
    outputs = [{"estimates": estimator(b)} | estimator.compute_details(b) for b in batches]
    return {
        name: torch.atleast_2d(values) for name, values in _concatenate_batches(outputs, -1).items()
    }


def _concatenate_batches(batches: Sequence[Tensors], dim: int) -> Tensors:
    return {name: torch.cat([batch[name] for batch in batches], dim) for name in batches[0]}
