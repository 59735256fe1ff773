"""The large-scale path, on a small data set with lowered thresholds."""

import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

from ageflow.errors import AgeflowError
from ageflow.estimators import ridge
from ageflow.evaluation.evaluate import evaluate
from ageflow.linalg.disk_matrix import DiskMatrix
from ageflow.training import data_module
from ageflow.training.loading import load_data
from ageflow.training.train import train
from ageflow.validation import duplicates
from ageflow.validation.images import extract_textures


@pytest.fixture
def use_large_path(monkeypatch, tmp_path):
    """Return a function that lowers the thresholds below the face count, with a new cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def lower_thresholds(*, on_disk=False):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{on_disk}"))
        monkeypatch.setattr("ageflow.linalg.gram.MAX_SAMPLES", 90)
        monkeypatch.setattr("ageflow.training.fold_fitter._MAX_AXES_SIZE", 20_000)
        monkeypatch.setattr("ageflow.training.fold_fitter._FORWARD_BATCH_SIZE", 40)
        monkeypatch.setattr("ageflow.validation.thumbnails._CHUNK_SIZE", 40)
        monkeypatch.setattr(data_module, "fits_in_memory", lambda *_: not on_disk)
        monkeypatch.setattr(data_module, "compute_principal_coordinates", None)

    return lower_thresholds


@pytest.fixture
def _quantized_textures(monkeypatch):
    """Quantize the exact path's textures too, since a fit on few photos magnifies rounding."""

    def extract_quantized(*arguments, **options):
        result = extract_textures(*arguments, **options)
        if isinstance(textures := result.textures, torch.Tensor):
            low, high = textures.aminmax(dim=1, keepdim=True)
            step = (high - low) / 254
            textures.copy_(((textures - low) / step).round() * step + low)
        return result

    monkeypatch.setattr(data_module, "extract_textures", extract_quantized)


def predict_ages(model, faces):
    rows = model.predict([face.photo for face in faces], [face.landmarks for face in faces])
    return [row[name] for row in rows for name in ("age", "age_low", "age_high")]


@pytest.mark.usefixtures("_quantized_textures")
@pytest.mark.parametrize("experiment", ["sam", "aam"])
def test_train_matches_exact_path(faces, unseen_faces, config, use_large_path, experiment):
    exact = train(faces, config(f"experiment={experiment}"))
    use_large_path()
    large = train(faces, config(f"experiment={experiment}"))
    expected, actual = (predict_ages(model, unseen_faces[:8]) for model in (exact, large))
    assert actual == pytest.approx(expected, abs=0.02)
    assert {k: (v.shape, v.dtype) for k, v in large.state_dict().items()} == {
        k: (v.shape, v.dtype) for k, v in exact.state_dict().items()
    }
    paths = [model.population(torch.tensor([5, 60])).textures for model in (exact, large)]
    torch.testing.assert_close(*paths, atol=5e-3, rtol=0)


@pytest.mark.usefixtures("_quantized_textures")
@pytest.mark.parametrize(
    "settings",
    [
        "appearance=sam protocol=kfold appearance.components=[4,8]",
        "appearance=aam protocol=holdout estimator=kernel_ridge estimator.centres=40",
        "appearance=aam protocol=two_fold estimator=mlp estimator.epochs=30 hierarchy=age",
    ],
)
def test_evaluate_matches_exact_path(faces, config, use_large_path, settings):
    def estimate_ages():
        result = evaluate(faces, config(*settings.split(), "calibration.in_evaluate=false"))
        return [row["age"] for row in result.predictions]

    expected = estimate_ages()
    use_large_path()
    assert estimate_ages() == pytest.approx(expected, abs=0.02)


def test_memory_cache_and_disk_give_same_model(faces, config, use_large_path, monkeypatch):
    def fit_textures(*overrides):
        settings = config("gender=none", "calibration.enabled=false", *overrides)
        return train(faces, settings).population.textures

    use_large_path()
    expected = fit_textures()
    with monkeypatch.context() as patch:
        patch.delattr(data_module, "extract_textures")
        assert fit_textures("appearance=aam").equal(expected)
    use_large_path(on_disk=True)
    assert fit_textures().equal(expected)


def test_full_disk_error_names_no_photo(faces, config, use_large_path, monkeypatch):
    def raise_disk_error(*_):
        raise AgeflowError("no room")

    use_large_path(on_disk=True)
    monkeypatch.setattr(DiskMatrix, "__setitem__", raise_disk_error)
    with pytest.raises(AgeflowError, match=r"^no room$"):
        train(faces, config())


def test_large_path_names_bad_photo(fgnet, config, use_large_path):
    use_large_path(on_disk=True)
    faces = load_data(fgnet, config()).faces
    faces[5].photo.write_bytes(faces[5].photo.read_bytes()[:700])
    with pytest.raises(AgeflowError, match=faces[5].photo.name):
        train(faces, config())


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("training.data_module.MAX_PHOTOS", "needs 1 to 10"),
        ("evaluation.cross_validation._MAX_LARGE_FOLDS", "protocol has 12"),
    ],
)
def test_limits_are_checked_before_warping(
    faces, config, use_large_path, monkeypatch, limit, message
):
    use_large_path()
    monkeypatch.setattr(f"ageflow.{limit}", 10)
    monkeypatch.delattr(data_module, "extract_textures")
    with pytest.raises(AgeflowError, match=message):
        evaluate(faces, config("protocol=lopo"))


def test_duplicate_trees_match_exhaustive_search(monkeypatch):
    thumbnails = torch.randn(1500, 8, 8) + torch.randn(8, 8)
    thumbnails[1200:] = thumbnails[torch.randperm(1200)[:300]] + 0.15 * torch.randn(300, 8, 8)
    thumbnails[[7, 9]] = 0  # Unreadable photos match nothing.
    expected = duplicates.find_near_duplicates(thumbnails)
    assert (expected != torch.arange(1500)).sum() > 290
    monkeypatch.setattr(duplicates, "_MAX_COMPARED", 100)
    assert duplicates.find_near_duplicates(thumbnails).equal(expected)
    monkeypatch.setattr(duplicates, "_TREE_COUNT", 1)
    assert not duplicates.find_near_duplicates(thumbnails).equal(expected)


def test_ridge_holds_out_large_groups(monkeypatch):
    codes, groups = torch.randn(300, 5).double(), torch.arange(300).clamp(max=149) // 3 % 50
    signs = (codes[:, 0] + torch.randn(300)).sign()
    monkeypatch.setattr(ridge, "_PENALTIES", [0.3])
    monkeypatch.setattr(ridge, "_MAX_CHUNK_ROWS", 20)
    actual = ridge.solve_ridge(*ridge.compute_spectrum(codes), signs, groups, ages=False).held_out
    reference = Ridge(alpha=0.3 * float(codes.square().sum()) / 300)
    expected = cross_val_predict(
        reference, codes.numpy(), signs.numpy(), groups=groups.numpy(), cv=LeaveOneGroupOut()
    )
    torch.testing.assert_close(actual, torch.from_numpy(expected))
    single_group = ridge.solve_ridge(*ridge.compute_spectrum(codes), signs, 0 * groups, ages=False)
    assert single_group.held_out.isnan().all()
