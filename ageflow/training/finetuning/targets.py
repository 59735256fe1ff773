"""The training targets of each face, from its labels and from a teacher, and their loss."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ageflow.data.faces import Face, encode_labels
from ageflow.estimators.age_distribution import AgeDistribution
from ageflow.estimators.base import Estimator
from ageflow.model.face_model import FaceModel


class TeacherOutputs(NamedTuple):
    """A teacher's estimates on clean images. One that it does not provide is NaN."""

    ages: Tensor  # (N,)
    age_distributions: Tensor  # (N, C); C is 0 unless its estimator is `distribution`
    gender_scores: Tensor  # (N,)


class Targets(NamedTuple):
    """What `N` faces are trained or validated against. A target with weight 0 is a placeholder."""

    ages: Tensor  # (N,)
    age_weights: Tensor  # (N,)
    genders: Tensor  # (N,) +1 for male and -1 for female
    gender_weights: Tensor  # (N,)
    age_distributions: Tensor | None = None  # (N, C)
    # (N, 2) bounds where the target is the model's own estimate within them, and NaN elsewhere
    age_ranges: Tensor | None = None
    teacher_scores: Tensor | None = None  # (N,) for gender
    teacher_weights: Tensor | None = None  # (N,)

    def select_rows(self, indices: Tensor) -> Targets:
        return Targets._make(None if each is None else each[indices] for each in self)

    def to(self, device: torch.device) -> Targets:
        return Targets._make(None if each is None else each.to(device) for each in self)


def compute_teacher_outputs(
    teacher: FaceModel, images: Tensor, landmarks: Tensor
) -> TeacherOutputs:
    """Run `teacher` on the arguments of its `forward`."""
    codes = teacher.encode_faces(images, landmarks)
    estimate = teacher.estimate_from_codes(codes)
    return TeacherOutputs(
        estimate.age, teacher.compute_age_distribution(codes), estimate.gender_score
    )


def create_validation_targets(faces: Sequence[Face], model: FaceModel) -> Targets:
    """Return the labels of `faces`, weighted so that each source counts equally for each label."""
    columns = []
    for label, values in encode_labels(faces).items():
        scored = (~values.isnan() & (getattr(model, label) is not None)).tolist()
        sizes = Counter(face.dataset for face, known in zip(faces, scored, strict=True) if known)
        weights = [
            known / max(sizes[face.dataset], 1) for face, known in zip(faces, scored, strict=True)
        ]
        columns += [values.float().nan_to_num(), torch.tensor(weights)]
    return Targets(*columns)


def create_training_targets(
    faces: Sequence[Face], model: FaceModel, teacher: TeacherOutputs | None, teacher_weight: float
) -> Targets:
    """Blend each label with the teacher's estimate, which stands alone where there is no label.

    An age range restricts the teacher's estimate or, without a teacher, the model's own.

    Args:
        faces: The training faces.
        model: The student, on the CPU.
        teacher: The teacher's outputs for `faces`, if any.
        teacher_weight: The teacher's fraction of a labeled face's target.
    """
    labels = encode_labels(faces)
    ages, genders = labels["age"].float(), labels["gender"].float()
    has_age, has_gender = ~ages.isnan(), ~genders.isnan()
    ranges = torch.tensor([face.age_range or (torch.nan,) * 2 for face in faces]).float()
    has_range = ~ranges[:, 0].isnan()
    targets = Targets(
        ages.nan_to_num(),
        (has_age | has_range).float(),
        genders.nan_to_num(),
        has_gender.float(),
        age_ranges=ranges if has_range.any() else None,
    )
    if teacher is not None and not teacher.ages.isnan().all():
        weights = torch.where(has_age, teacher_weight, 1.0)
        teacher_ages, distributions = teacher.ages, None
        if isinstance(head := model.age, AgeDistribution):
            distributions = teacher.age_distributions
            if not distributions.shape[1]:
                distributions = head.compute_soft_labels(teacher_ages)
            distributions = _restrict_distributions(distributions, ranges, distributions)
            distributions = head.compute_soft_labels(targets.ages).lerp(
                distributions, weights[:, None]
            )
        targets = targets._replace(
            ages=targets.ages.lerp(_restrict_ages(teacher_ages, ranges, teacher_ages), weights),
            age_weights=torch.ones_like(ages),
            age_distributions=distributions,
            age_ranges=None,
        )
    elif targets.age_ranges is not None and isinstance(head := model.age, AgeDistribution):
        targets = targets._replace(age_distributions=head.compute_soft_labels(targets.ages))
    if teacher is not None and not teacher.gender_scores.isnan().all():
        weights = torch.where(has_gender, teacher_weight, 1.0)
        targets = targets._replace(
            gender_weights=1 - weights,
            teacher_scores=teacher.gender_scores,
            teacher_weights=weights,
        )
    return targets


def _restrict_ages(ages: Tensor, ranges: Tensor, default: Tensor) -> Tensor:
    """Clamp `(B,)` ages to `(B, 2)` ranges. Rows whose range is NaN take `default`."""
    low, high = ranges.unbind(1)
    return default.where(low.isnan(), ages.clamp(low, high))


def _restrict_distributions(distributions: Tensor, ranges: Tensor, default: Tensor) -> Tensor:
    """Condition `(B, C)` distributions on `(B, 2)` ranges. Rows with NaN take `default`."""
    low, high = ranges[..., None].unbind(1)
    years = torch.arange(distributions.shape[1], device=distributions.device)
    inside = (distributions + 1e-20) * ((years >= low.floor()) & (years <= high))
    return default.where(low.isnan(), inside / inside.sum(dim=1, keepdim=True))


def compute_training_loss(model: FaceModel, codes: list[Tensor], targets: Targets) -> Tensor:
    """Return the mean loss of a batch, given the result of `model.encode_faces`."""
    losses = []
    if model.age is not None:
        with model.age.use_soft_selection():
            losses.append(_compute_age_losses(model.age, codes[0], targets) * targets.age_weights)
    if (head := model.gender) is not None:
        supervised = head.compute_loss(codes[-1], targets.genders, ages=False)
        losses.append(supervised * targets.gender_weights)
        if targets.teacher_scores is not None and targets.teacher_weights is not None:
            distilled = head.compute_distillation_loss(
                codes[-1], targets.teacher_scores, ages=False
            )
            losses.append(distilled * targets.teacher_weights)
    return sum(losses[1:], losses[0]).mean()


def _compute_age_losses(head: Estimator, codes: Tensor, targets: Targets) -> Tensor:
    ages, distributions, ranges = targets.ages, targets.age_distributions, targets.age_ranges
    if ranges is not None:
        # Cross-entropy to the conditioned distribution has the gradient of -log P(range).
        with torch.no_grad():
            ages = _restrict_ages(head(codes), ranges, ages)
            if distributions is not None:
                own = head.compute_distribution(codes)
                distributions = _restrict_distributions(own, ranges, distributions)
    return head.compute_distillation_loss(codes, ages, distributions, ages=True)
