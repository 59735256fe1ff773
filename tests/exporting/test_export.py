"""Every component in every format. A capture takes seconds, so each model combines several."""

import copy
import json
import subprocess
import sys
import sysconfig
import zipfile
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice, product
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

import ageflow
from ageflow.data.photos import list_images
from ageflow.estimators import ESTIMATORS, HIERARCHIES
from ageflow.exporting.export import FORMATS, import_backend
from ageflow.exporting.interface import Interface
from ageflow.exporting.pt2 import capture_program
from ageflow.exporting.wrappers import BoxEstimate, build_export_module
from ageflow.locate.crops import compute_crop_transform, crop_around_shape, crop_tensors
from ageflow.locate.detector import Detector
from ageflow.locate.face_check import MIN_LIKENESS
from ageflow.model.face_model import Estimate
from ageflow.training.train import train

SUFFIXES = {"torchscript": ".pt", "pt2": ".pt2", "onnx": ".onnx"}
SMALL_SETTINGS = {"mlp": {"epochs": 10}, "som": {"epochs": 10, "grid_size": 4, "lvq_epochs": 2}}
# Writing a .pt2 file edits the captured program, so with `shared_capture` it comes last.
CAPTURED_FORMATS = ("onnx", "pt2")
each_format = pytest.mark.parametrize("format", FORMATS)


def iterate_batches(faces):
    """Images and landmarks, at sizes that `export` neither captures nor checks."""
    for subset, size in ((faces[:1], (176, 190)), (faces[5::8][:7], (333, 180))):
        images = torch.stack([to_tensor(face.photo.crop((0, 0, *size))) for face in subset])
        yield images, torch.stack([face.landmarks for face in subset])


def compute_boxes(landmarks):
    return torch.cat([landmarks.amin(dim=1), landmarks.amax(dim=1) + 1], dim=1).round()


def get_row_boxes(rows):
    return torch.tensor(
        [[row[side] for side in ("left", "top", "right", "bottom")] for row in rows]
    )


def assert_agree(actual, expected):
    torch.testing.assert_close(tuple(actual), tuple(expected), atol=0.01, rtol=0, equal_nan=True)


def export_and_load(model, format, **options):
    path = Path("model").with_suffix(SUFFIXES[format])
    ageflow.export(model, path, **options)
    return import_backend(format).load_runner(path.read_bytes())


@pytest.fixture(scope="module", autouse=True)
def _cache_runners():
    """Verification has loaded each file already, which takes a second."""
    with pytest.MonkeyPatch.context() as patch:
        for backend in map(import_backend, CAPTURED_FORMATS):
            patch.setattr(backend, "load_runner", cache(backend.load_runner))
        yield


@pytest.fixture
def shared_capture(monkeypatch):
    """The formats of a test's only model share one capture."""
    programs = []

    def capture_once(*arguments):
        if not programs:
            programs.append(capture_program(*arguments))
        return programs[0]

    for backend in map(import_backend, CAPTURED_FORMATS):
        monkeypatch.setattr(backend, "capture_program", capture_once)


@pytest.fixture(scope="module")
def export_paths(model, tmp_path_factory):
    """The sAM, with its interval and its SVM for gender, in each format."""
    directory = tmp_path_factory.mktemp("exports")
    paths = {format: directory / f"model{suffix}" for format, suffix in SUFFIXES.items()}
    for path in paths.values():
        ageflow.export(model, path)
    assert set(directory.iterdir()) == set(paths.values())
    return paths


@each_format
def test_export_matches_model(export_paths, model, unseen_faces, format):
    run = import_backend(format).load_runner(export_paths[format].read_bytes())
    for inputs in iterate_batches(unseen_faces):
        assert_agree(actual := run(*inputs), model(*inputs))
        assert torch.stack(tuple(actual[:5])).isfinite().all()


def test_exports_run_without_ageflow_and_hold_metadata(export_paths, model, unseen_faces):
    *_, inputs = iterate_batches(unseen_faces)
    torch.save(inputs, "inputs.pt")
    program = """
import json, sys
sys.modules["ageflow"] = sys.modules["kornia"] = sys.modules["timm"] = None
import onnxruntime, torch
images, landmarks = torch.load("inputs.pt")
metadata = [{"ageflow.json": ""}, {"ageflow.json": ""}]
unit = torch._C.CompilationUnit()
script = torch._C.import_ir_module(unit, sys.argv[1], None, metadata[0], False)
program = torch.export.load(sys.argv[2], extra_files=metadata[1]).module()
session = onnxruntime.InferenceSession(sys.argv[3])
assert session.get_inputs()[0].shape == ["batch", 3, "height", "width"]
metadata.append(session.get_modelmeta().custom_metadata_map)
ages = [script.forward(images, landmarks)[0], program(images, landmarks)[0]]
ages += session.run(["age"], {"images": images.numpy(), "landmarks": landmarks.numpy()})
print(json.dumps([[a.tolist(), json.loads(n["ageflow.json"])] for a, n in zip(ages, metadata)]))
"""
    results = json.loads(
        subprocess.check_output([sys.executable, "-c", program, *export_paths.values()])
    )
    assert len(results) == len(FORMATS)
    for ages, metadata in results:
        assert ages == pytest.approx(model(*inputs).age.tolist(), abs=0.01)
        assert list(metadata["conventions"]) == ["images", "landmarks", *Estimate._fields]
        assert metadata["mean_shape"] == model.front_end.reference.tolist()


@each_format
def test_export_contains_no_path_or_fingerprint(export_paths, model, format):
    content = export_paths[format].read_bytes()
    if format != "onnx":
        with zipfile.ZipFile(export_paths[format]) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    for directory in (
        ageflow.__path__[0],
        sysconfig.get_path("purelib"),
        export_paths[format].parent,
    ):
        assert str(directory).encode() not in content
    assert model.trained_on[0].numpy().tobytes() not in content


@pytest.mark.usefixtures("shared_capture")
def test_export_finetuned_color_model_with_features(faces, unseen_faces, config, tiny_network):
    settings = config(
        *tiny_network[1:],
        "features=[detail,backbone]",
        "features.backbone.mirror=true",
        "features.detail.cells=5",
        "appearance=aam",
        "texture.colour=true",
        "estimator=som",
        "estimator.grid_size=4",
        "estimator.epochs=10",
        "gender=none",
        "tuning=end_to_end",
        "tuning.epochs=1",
    )
    model = train(faces, settings)
    # Tuning keeps them only if they help.
    model.front_end.shifts = 0.003 * torch.randn_like(model.front_end.reference)
    for format in ("torchscript", *CAPTURED_FORMATS):
        run = export_and_load(model, format)
        for inputs in iterate_batches(unseen_faces):
            assert_agree(run(*inputs), model(*inputs))


@pytest.mark.usefixtures("shared_capture")
def test_export_gender_only_model(faces, unseen_faces, config):
    model = train([replace(face, age=None) for face in faces], config("experiment=sam"))
    for format in ("torchscript", *CAPTURED_FORMATS):
        run = export_and_load(model, format)
        for inputs in iterate_batches(unseen_faces):
            assert_agree(actual := run(*inputs), model(*inputs))
            assert actual[0].isnan().all()
            assert actual[1].isfinite().all()


class EstimatorList(nn.Module):
    """Many estimators as one model. Its codes are the landmarks' first column."""

    def __init__(self, estimators):
        super().__init__()
        self.estimators = nn.ModuleList(estimators)

    def forward(self, images: Tensor, landmarks: Tensor) -> list[Tensor]:
        return [estimator(landmarks[..., 0]) for estimator in self.estimators]


def fit_estimators(pairs):
    """Fit the (estimator, hierarchy) `pairs`, their soft variants and every gender estimator."""
    codes = torch.randn(200, 4)
    ages = 25 + 10 * codes[:, 0] + 3 * codes[:, 1] * codes[:, 2] + 3 * torch.randn(200)
    estimators = [make().fit(codes, codes[:, 1].sign()) for make in ESTIMATORS["gender"].values()]
    for name, hierarchy in pairs:
        make = partial(ESTIMATORS["age"][name], **SMALL_SETTINGS.get(name, {}))
        estimators.append(HIERARCHIES[hierarchy](make).fit(codes, ages.clamp(min=0).round()))
        if name in {"distance", "som"}:
            estimators.append(copy.deepcopy(estimators[-1]).soften())
    for buffer in (module := EstimatorList(estimators)).buffers():
        buffer.data = buffer.clone(memory_format=torch.contiguous_format)
    return module.eval()


@pytest.mark.usefixtures("shared_capture")
@pytest.mark.parametrize("formats", [("torchscript",), CAPTURED_FORMATS])
def test_export_every_estimator_and_hierarchy(formats):
    def create_inputs(batch):
        return {"images": torch.rand(batch, 3, 4, 5), "landmarks": torch.randn(batch, 4, 2)}

    # Compiling every pair is quick. Capturing is not, so there the hierarchies alternate.
    kinds = ESTIMATORS["age"]
    alternating = zip(kinds, cycle(["none", "age", "both", "appearance"]), strict=False)
    module = fit_estimators(
        product(kinds, HIERARCHIES) if "torchscript" in formats else alternating
    )
    names = [f"estimate{index}" for index in range(len(module.estimators))]
    for backend in map(import_backend, formats):
        content = backend.serialize_model(module, Interface(create_inputs(2), names, {}))
        run = backend.load_runner(content)
        for batch in (1, 7, 50):
            inputs = create_inputs(batch).values()
            assert_agree(run(*inputs), module(*inputs))


def test_box_export_matches_predict(landmarker_model, unseen_faces):
    run, faces = export_and_load(landmarker_model, "torchscript", boxes=True), unseen_faces[::4]
    rows = landmarker_model.predict(
        [face.photo for face in faces], detector=Detector(one_face=True)
    )
    errors, differences = [], []
    for face, row in zip(faces, rows, strict=True):
        box = get_row_boxes([row])
        actual = BoxEstimate(*run(to_tensor(face.photo)[None], box))
        assert actual.likeness > MIN_LIKENESS
        errors.append(float((actual.landmarks[0] - face.landmarks).norm(dim=1).mean()))
        differences.append(abs(float(actual.age) - row["age"]))
    assert max(errors) < 2.5
    assert sum(differences) / len(differences) < 0.5
    assert BoxEstimate(*run(torch.full((1, 3, 150, 150), 0.5), box)).likeness < MIN_LIKENESS


def test_shipped_box_export_accepts_detector_boxes(real_data, detector_weights):
    model = ageflow.load()
    run, paths = (
        export_and_load(model, "torchscript", boxes=True),
        list_images(real_data / "london"),
    )
    photos = [Image.open(path).reduce(3) for path in islice(paths, 5)]
    rows = model.predict(photos, detector=Detector(weights=detector_weights))
    actual = BoxEstimate(*run(torch.stack(list(map(to_tensor, photos))), get_row_boxes(rows)))
    for name in ("age", "age_low", "age_high"):
        expected = torch.tensor([row[name] for row in rows])
        assert (getattr(actual, name) - expected).abs().median() < 0.4
    assert (actual.gender_score >= 0).tolist() == [row["gender"] == "male" for row in rows]


@pytest.mark.usefixtures("shared_capture")
def test_box_export_in_captured_formats(landmarker_model, unseen_faces):
    # The stages are alike, and one takes a third of the time to capture.
    model = copy.deepcopy(landmarker_model)
    model.landmarker.weights = model.landmarker.weights[:1]
    eager = build_export_module(model, boxes=True)
    for format in CAPTURED_FORMATS:
        run = export_and_load(model, format, boxes=True)
        for images, landmarks in iterate_batches(unseen_faces):
            inputs = images, compute_boxes(landmarks)
            assert_agree(run(*inputs), eager(*inputs))
        # An empty box, and one beside the photo.
        actual = BoxEstimate(*run(images[:2], torch.tensor([[9.0, 9, 9, 9], [900, 0, 990, 90]])))
        assert (actual.likeness < MIN_LIKENESS).all()


@pytest.mark.parametrize("scale", [0.6, 1, 3.3])
def test_crop_tensors_matches_pillow(landmarker_model, faces, scale):
    face, mean = faces[0], landmarker_model.landmarker.mean
    photo = face.photo.convert("L").resize([round(scale * side) for side in face.photo.size])
    expected = crop_around_shape(photo, scale * face.landmarks, mean).pixels
    transform = compute_crop_transform(scale * face.landmarks[None], mean, torch.float32)
    actual = crop_tensors(to_tensor(photo)[None], *transform)
    assert (255 * actual[0] - torch.from_numpy(expected)).abs().mean() < 1


@pytest.mark.parametrize("error", [0.02, torch.nan])
def test_failed_verification_keeps_existing_file(export_paths, model, monkeypatch, error):
    existing, load_runner = (
        export_paths["torchscript"].copy("model.pt"),
        import_backend("torchscript").load_runner,
    )

    def load_perturbed_runner(content):
        run = load_runner(content)
        return lambda *inputs: [run(*inputs)[0] + error, *run(*inputs)[1:]]

    monkeypatch.setattr(import_backend("torchscript"), "load_runner", load_perturbed_runner)
    before = existing.stat()
    with pytest.raises(ageflow.AgeflowError, match=r"model\.pt: not written, because its age"):
        ageflow.export(model, existing)
    assert list(Path().iterdir()) == [existing]
    assert existing.stat().st_ino == before.st_ino


def test_export_explains_unsupported_module(model):
    class Unscriptable(nn.Module):
        def forward(self, scores):
            return scores[:, 0] * len({1, 2})

    model = copy.deepcopy(model)
    model.gender = Unscriptable()
    with pytest.raises(ageflow.AgeflowError, match="does not work as torchscript"):
        ageflow.export(model, "model.pt")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "new.safetensors"], "new.safetensors: names a trained model"),
        (["--out", "notes.txt"], "notes.txt: exists, and is no exported model"),
        (["--out", "."], "is a directory"),
        (["--out", "notes.txt/model.pt"], "notes.txt/model.pt: "),
        (["--out", "model.pt", "--boxes"], "landmarker=train"),
        (["--out", "model.pt", "--photos"], "cannot take photos"),
        (["--out", "model.pt", "--min-face-size", "64"], "only with --photos"),
        (["--out", "model.onnx"], "model.onnx: ONNX needs onnxruntime"),
    ],
)
def test_export_command_rejects_invalid_arguments(cli, model_file, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    Path("notes.txt").write_text("mine")
    result = cli("export", "--model", model_file, *arguments)
    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_export_command_replaces_export_in_requested_format(cli, export_paths, model_file):
    out = export_paths["onnx"].copy("model.onnx")
    result = cli("export", "--model", model_file, "--format", "torchscript", "--out", out)
    assert (result.code, zipfile.is_zipfile(out)) == (0, True)
    assert 'torch::jit::load("model.onnx")' in result.out
    assert "torch 2.16 has no torch.jit.load" in result.out


@pytest.mark.parametrize("format", ["torchscript", "pt2"])
def test_export_runs_on_device_that_it_is_moved_to(export_paths, unseen_faces, format):
    # Most operators reject a mix of CPU and meta tensors, as they do one of CPU and CUDA.
    inputs = [tensor.to("meta") for tensor in next(iterate_batches(unseen_faces))]
    if format == "pt2":
        program = torch.export.load(export_paths[format])
        assert "cpu" not in program.graph_module.code
        run = program.module().to("meta")
    else:
        unit, path = torch._C.CompilationUnit(), str(export_paths[format])
        run = torch._C.import_ir_module(unit, path, torch.device("meta"), {}, False).forward
    with torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True):
        assert {output.device.type for output in run(*inputs)} == {"meta"}


def test_other_formats_do_not_import_torchscript(monkeypatch):
    monkeypatch.setitem(sys.modules, "ageflow.exporting.torchscript", None)
    assert "torch.export.load('a.pt2')" in import_backend("pt2").format_load_example("a.pt2")
    with pytest.raises(ageflow.AgeflowError, match="does not work as torchscript"):
        import_backend("torchscript")


@pytest.mark.parametrize("format", ["pt2", "onnx"])
def test_load_example_loads_file(export_paths, format):
    _, *lines = import_backend(format).format_load_example(str(export_paths[format])).splitlines()
    exec("\n".join(map(str.strip, lines)), variables := {})
    assert variables.keys() & {"model", "session"}
