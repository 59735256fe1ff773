"""One module from pixels and landmarks to age and gender."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, override

import torch
from torch import Tensor, nn
from torch.jit import is_scripting  # type: ignore[attr-defined]

from ageflow.appearance.encoder import Encoder
from ageflow.appearance.front_end import FrontEnd, ShapeTexture
from ageflow.appearance.trajectory import AgeTrajectory
from ageflow.estimators.calibration import Calibration
from ageflow.features.base import Feature
from ageflow.features.cropping import compute_visible_outline
from ageflow.inference.largest_faces import estimate_largest_faces
from ageflow.inference.prediction import GivenLandmarks, iterate_predictions
from ageflow.inference.requests import GivenBoxes, Photos
from ageflow.inference.rows import Prediction, RowLayout
from ageflow.linalg.batched import create_empty_buffer
from ageflow.linalg.fitted_module import FittedModule
from ageflow.locate.detector import Detector
from ageflow.locate.landmarker import Landmarker
from ageflow.locate.scheme import create_landmarker
from ageflow.model.metadata import ModelMetadata
from ageflow.model.spec import PipelineSpec
from ageflow.video.frames import DEFAULT_FPS


class Estimate(NamedTuple):
    """The outputs of a model. One that the model does not provide is NaN."""

    age: Tensor  # (B,) years
    gender_score: Tensor  # (B,) male at 0 and above, female below
    age_low: Tensor  # (B,) the bounds of the prediction interval
    age_high: Tensor
    p_male: Tensor  # (B,)
    place: Tensor  # (B, 2) column and row on a SOM's grid


class FaceModel(FittedModule):
    """A front end and feature extractors, with an encoder and an estimator for each label.

    `half()` and `to(torch.bfloat16)` convert only the features' networks, and autocast is disabled
    inside the model: 16 bits cannot address a pixel, and subspaces amplify their rounding errors.

    Args:
        front_end: Aligns the landmarks and warps the texture.
        features: The other feature extractors, by name.
        specs: The pipeline of age, of gender, or of both in that order.
        metadata: What the model was trained on, and how.

    Attributes:
        encoders: Age's is first and gender's is last. Equal unsupervised encoders are shared.
        detector: The detection settings of `predict` and `forward`. They are not saved.
        landmarker: Finds the landmarks for `predict`, if the model has one.
        population: The age trajectory in the first appearance model, for rendering.
        trained_on: The fingerprints of the images that the encoders, the estimators and the
            calibration were fitted on.
        uses_textures: Whether any component reads the front end's shapes and textures.
    """

    __jit_ignored_attributes__ = ("recipes", "detector", "metadata")

    def __init__(
        self,
        front_end: FrontEnd,
        features: Mapping[str, Feature],
        specs: Sequence[PipelineSpec],
        metadata: ModelMetadata,
    ) -> None:
        super().__init__()
        self.recipes, self.metadata = list(specs), metadata
        self.front_end, self.features = front_end, nn.ModuleDict(features)
        encoders = [spec.build_encoder() for spec in specs]
        if not encoders[0].supervised and specs[0].encoding == specs[-1].encoding:
            del encoders[1:]
        self.encoders = nn.ModuleList(encoders)
        estimators = {spec.label: spec.build_estimator() for spec in specs}
        self.age, self.gender = estimators.get("age"), estimators.get("gender")
        self.calibration = Calibration()
        self.detector = Detector()
        self.landmarker: Landmarker | None = None
        self.population: AgeTrajectory | None = None
        self.trained_on = create_empty_buffer(dtype=torch.long)
        self.uses_textures = any(encoder.appearance is not None for encoder in encoders) or any(
            feature.uses_textures for feature in features.values()
        )

    def forward(self, images: Tensor, landmarks: Tensor | None = None) -> Estimate:
        """Estimate from `(B, 3, H, W)` RGB `images` in [0, 1] and `(B, L, 2)` `landmarks`.

        Without `landmarks`, the model's `detector` and landmarker find each image's largest face.
        An image with no face then gives NaN and a zero gradient.
        """
        if landmarks is not None:
            return self.estimate_from_codes(self.encode_faces(images, landmarks))
        # TorchScript does not compile what stands under exactly this test.
        if not is_scripting():
            check_images(images)
            return Estimate(*estimate_largest_faces(self, images, self.detector))
        raise ValueError("an exported model needs landmarks")

    def encode_faces(self, images: Tensor, landmarks: Tensor) -> list[Tensor]:
        """Return each encoder's `(B, K)` codes, for the arguments of `forward`."""
        reference = self.front_end.reference
        check_images(images)
        if list(landmarks.shape) != [images.shape[0], reference.shape[0], 2]:
            raise ValueError(
                f"landmarks must be ({images.shape[0]}, {reference.shape[0]}, 2) "
                f"for these images and this model, got {list(landmarks.shape)}"
            )
        if landmarks.dtype == torch.bfloat16:
            raise ValueError("landmarks must be float32: bfloat16 rounds them by whole pixels")
        images = images.to(reference.dtype)
        landmarks = self.front_end.shift_landmarks(landmarks.to(reference.dtype))
        if self.uses_textures:
            faces = self.front_end(images, landmarks)
        else:
            faces = ShapeTexture(landmarks[:, :0, 0], landmarks[:, :0, 0])
        features: list[Tensor] = []
        for feature in self.features.values():
            features.append(feature(images, landmarks, faces.textures))  # noqa: PERF401  (TorchScript)
        return [encoder(faces, features) for encoder in self.encoders]

    def estimate_from_codes(self, codes: list[Tensor]) -> Estimate:
        """Apply the estimators and the calibration to the result of `encode_faces`."""
        missing = torch.full_like(codes[0][:, 0], float("nan"))
        age, position = missing, missing.expand(2, -1).t()
        if self.age is not None:
            age, position = self.age(codes[0]), self.age.compute_map_position(codes[0])
        score = self.gender(codes[-1]) if self.gender is not None else missing
        distributions = self.compute_age_distribution(codes)
        low, high = self.calibration.compute_interval(age, distributions).unbind(-1)
        p_male = self.calibration.compute_male_probability(score)
        return Estimate(age, score, low, high, p_male, position)

    def compute_age_distribution(self, codes: list[Tensor]) -> Tensor:
        """Return the `(B, C)` probabilities of the ages 0, 1, ...; `C` is 0 if it has none."""
        if self.age is None:
            return codes[0][:, :0]
        return self.age.compute_distribution(codes[0])

    def soften(self, soft: bool = True) -> Self:
        """Replace the age estimator's hard selections with blends, so that gradients flow."""
        if self.age is not None:
            self.age.soften(soft)
        return self

    def predict(
        self,
        photos: Photos,
        landmarks: GivenLandmarks = None,
        *,
        boxes: GivenBoxes = None,
        detector: Detector | None = None,
        find: bool = False,
        threshold: float | None = None,
        batch_size: int | None = None,
        fps: float = DEFAULT_FPS,
    ) -> list[Prediction]:
        """Return the rows that `ageflow predict` prints. A failed image has the cause as `status`.

        Args:
            photos: One photo, a `(B, 3, H, W)` tensor, or any iterable of photos. A photo is a path
                (also of a directory), bytes, a binary file object, a PIL image, an `(H, W, 3)`
                array or a `(3, H, W)` tensor, as uint8 or as floats in [0, 1].
            landmarks: For each photo, `(L, 2)` points or a landmark file; or one file or directory
                for them all. A photo on disk needs none if its file lies beside it.
                With none, the model's landmarker finds them.
            boxes: For each photo, `(4,)` or `(F, 4)` left, top, right and bottom in pixels, in
                place of the detector. The rows keep their order.
            detector: Replaces the model's `detector`.
            find: Find landmarks even for photos that have them.
            threshold: Add `p_at_least`, the probability that the age is this many years or more.
            batch_size: The maximum photo count of a batch; by default 16 on a CPU, 256 on a GPU.
            fps: The sampling rate of a video file, whose rows gain `time` and `track`.
        """
        layout = RowLayout(self, threshold)
        results = iterate_predictions(
            self,
            photos,
            landmarks,
            boxes=boxes,
            detector=detector or self.detector,
            find=find,
            threshold=threshold,
            batch_size=batch_size,
            fps=fps,
        )
        return [row for result in results for row in layout.create_rows(result)]

    def get_feature_extractors(self) -> list[Feature]:
        return list(self.get_named_features().values())

    def get_named_features(self) -> dict[str, Feature]:
        return {name: each for name, each in self.features.items() if isinstance(each, Feature)}

    def get_encoder(self, spec: PipelineSpec) -> Encoder:
        encoder = self.encoders[0 if spec.label == "age" else -1]
        assert isinstance(encoder, Encoder)
        return encoder

    def get_fingerprints(self) -> dict[str, Tensor]:
        """Return the fingerprints of the images whose labels each component learned from."""
        features = {
            f"backbone ({name})": fingerprints
            for name, feature in self.get_named_features().items()
            if len(fingerprints := feature.get_fingerprints())
        }
        return features | {"estimator or its calibration": self.trained_on}

    def compute_outline(self, landmarks: Tensor) -> Tensor:
        """Return `(..., n, 2)` points that bound the pixels read for `(..., L, 2)` `landmarks`."""
        return compute_visible_outline(landmarks, self.front_end, self.get_feature_extractors())

    @override
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device_type = self.front_end.reference.device.type
        # An unconditional context would put the device's name into exported graphs.
        if not torch.is_autocast_enabled(device_type):
            return super().__call__(*args, **kwargs)
        with torch.autocast(device_type, enabled=False):
            return super().__call__(*args, **kwargs)

    @override
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert_with_full_precision(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            is_16_bit = converted.dtype in {torch.float16, torch.bfloat16}
            return tensor.to(converted.device, torch.float32) if is_16_bit else converted

        super()._apply(convert_with_full_precision, recurse)  # type: ignore[no-untyped-call]
        for feature in self.get_feature_extractors():
            if recurse and (network := feature.get_network()) is not None:
                network._apply(fn)
        return self

    @override
    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        stored_children = {key.removeprefix(prefix).partition(".")[0] for key in state_dict}
        if "landmarker" in stored_children and self.landmarker is None:
            self.landmarker = create_landmarker(state_dict, f"{prefix}landmarker.")
        if "population" in stored_children and self.population is None:
            self.population = AgeTrajectory()
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def check_images(images: Tensor) -> None:
    """Raise `ValueError` unless `images` is a `(B, 1 or 3, H, W)` floating-point tensor."""
    if images.dim() != 4 or images.shape[1] not in [1, 3]:
        raise ValueError(f"images must be (B, 3, H, W), got {list(images.shape)}")
    if not images.is_floating_point():
        raise ValueError("images must be floats in [0, 1]")
