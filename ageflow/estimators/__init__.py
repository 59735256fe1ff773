"""Estimators of age or gender from codes, and hierarchies of them."""

from ageflow.estimators.age_distribution import AgeDistribution
from ageflow.estimators.age_specific import AgeSpecific
from ageflow.estimators.appearance_specific import AppearanceSpecific
from ageflow.estimators.base import Estimator
from ageflow.estimators.custom import CustomEstimator
from ageflow.estimators.distance import ShortestDistance
from ageflow.estimators.kernel_ridge import KernelRidge
from ageflow.estimators.linear import Linear
from ageflow.estimators.linear_ridge import LinearRidge
from ageflow.estimators.mlp import MLP
from ageflow.estimators.quadratic import Quadratic
from ageflow.estimators.registry import ESTIMATORS, HIERARCHIES
from ageflow.estimators.som import SOM
from ageflow.estimators.svm import LinearSVM

__all__ = [
    "ESTIMATORS",
    "HIERARCHIES",
    "MLP",
    "SOM",
    "AgeDistribution",
    "AgeSpecific",
    "AppearanceSpecific",
    "CustomEstimator",
    "Estimator",
    "KernelRidge",
    "Linear",
    "LinearRidge",
    "LinearSVM",
    "Quadratic",
    "ShortestDistance",
]
