"""The estimators and hierarchies that configs and model files can name."""

from collections.abc import Callable

from torch import nn

from ageflow.data.faces import Label
from ageflow.estimators.base import Estimator
from ageflow.registry import Registry

type EstimatorFactory = Callable[[], Estimator]

# `build_estimator` adapts a registered module that is no `Estimator`.
ESTIMATORS: dict[Label, Registry[nn.Module]] = {
    "age": Registry(__package__, "ageflow.estimators"),
    "gender": Registry(__package__, "ageflow.gender_estimators"),
}
# A hierarchy takes an `EstimatorFactory`, and then its own settings.
HIERARCHIES = Registry[Estimator](__package__)


@HIERARCHIES.register("none")
def create_flat_estimator(create_estimator: EstimatorFactory) -> Estimator:
    """Return the estimator with no hierarchy around it."""
    return create_estimator()
