import sys
from functools import partial

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsRegressor

from ageflow.errors import AgeflowError
from ageflow.estimators import ESTIMATORS, HIERARCHIES
from ageflow.estimators.custom import build_estimator
from ageflow.plugins import check_import
from ageflow.registry import Registry

pytestmark = pytest.mark.usefixtures("user_package")


@pytest.fixture
def problem():
    codes = torch.randn(150, 3)
    return codes, (30 + 8 * codes[:, 0] + torch.randn(150)).round()


def create_custom(class_name, **settings):
    return build_estimator(
        "estimator", {"_target_": f"user_modules.{class_name}"} | settings, "age"
    )


def test_module_with_fit_matches_scikit_learn_in_each_fold(problem):
    codes, ages = problem
    codes = torch.stack([codes, codes * torch.tensor([3, 1, 1])])
    sample_mask = torch.arange(150) % 3 != torch.arange(2)[:, None]
    actual = create_custom("NearestNeighbors", k=3).fit(codes, ages, sample_mask)(codes)
    for fold, mask in enumerate(sample_mask):
        reference = KNeighborsRegressor(3).fit(codes[fold, mask], ages[mask])
        np.testing.assert_allclose(actual[fold], reference.predict(codes[fold]), rtol=1e-6)


@pytest.mark.parametrize("hierarchy", HIERARCHIES)
def test_state_dict_restores_module_in_hierarchy(problem, hierarchy):
    create = partial(HIERARCHIES[hierarchy], partial(create_custom, "NearestNeighbors"))
    fitted, loaded = create().fit(*problem), create()
    loaded.load_state_dict(fitted.state_dict())
    assert loaded(problem[0]).equal(fitted(problem[0]))
    assert (loaded(problem[0]) - problem[1]).abs().mean() < 3


def test_module_with_state_outside_tensors_predicts_but_is_not_saved(problem):
    estimator = create_custom("FloatMean").fit(*problem)
    torch.testing.assert_close(estimator(problem[0]), problem[1].mean().expand(150))
    with pytest.raises(AgeflowError, match="FloatMean cannot be saved"):
        estimator.state_dict()


def test_needs_optimizer_reaches_through_hierarchies():
    assert HIERARCHIES["both"](partial(create_custom, "Perceptron")).needs_optimizer
    assert not HIERARCHIES["both"](partial(create_custom, "NearestNeighbors")).needs_optimizer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "custom", "_target_": None}, "estimator._target_ must name a class"),
        ({"_target_": "user_modules.Missing"}, "cannot be imported"),
        ({"_target_": "missing_package.Class"}, "PYTHONPATH"),
        ({"_target_": "math.sqrt"}, "not a subclass of torch.nn.Module"),
        ({"_target_": "user_modules.NearestNeighbors", "kk": 2}, "estimator.kk"),
        ({"_target_": "user_modules.Perceptron", "output_count": 2}, r"got \(16, 2\)"),
        ({"_target_": "user_modules.Perceptron", "_optimizer_": {"lr": 1}}, "_optimizer_.lr"),
        ({"name": "linear", "_optimizer_": {"epochs": 1}}, "_optimizer_ has no effect"),
    ],
)
def test_invalid_settings_are_named(problem, settings, message):
    with pytest.raises(AgeflowError, match=message):
        build_estimator("estimator", settings, "age").fit(*problem)


@pytest.mark.parametrize("allow_import", [False, [], "user", ["other"], "user_modules.Nearest"])
def test_check_import_refuses_without_importing(allow_import):
    with pytest.raises(AgeflowError, match="--allow-import user_modules"):
        check_import({"_target_": "user_modules.NearestNeighbors"}, ESTIMATORS["age"], allow_import)
    assert "user_modules" not in sys.modules


def test_entry_point_registers_name_and_allows_its_class_alone(user_package):
    (metadata := user_package / "user_modules-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: user_modules\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[ageflow.estimators]\nknn = user_modules:NearestNeighbors\n"
    )
    assert "knn" in list(ESTIMATORS["age"])
    registry = Registry(entry_point_group="ageflow.estimators")
    check_import({"_target_": "user_modules.NearestNeighbors"}, registry, False)
    assert registry["knn"](k=2).k == 2
    with pytest.raises(AgeflowError, match="not registered"):
        check_import({"_target_": "user_modules.Perceptron"}, registry, False)
