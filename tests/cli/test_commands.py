import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest

from ageflow.cli.options import make_parser


def read_csv(path):
    return list(csv.DictReader(io.StringIO(Path(path).read_text())))


def test_evaluate_writes_metrics_consistent_with_predictions(cli, fgnet):
    result = cli("evaluate", "--data", fgnet, "--out", "año=1,2", "experiment=sam")
    assert result.code == 0
    assert "Results: año=1,2" in result.out
    rows = read_csv("año=1,2/predictions.csv")
    metrics = json.loads(Path("año=1,2/metrics.json").read_text())
    assert metrics["n"] == len(rows) == 96
    errors = [abs(float(row["age"]) - float(row["true_age"])) for row in rows]
    assert metrics["mae"] == pytest.approx(sum(errors) / 96)
    correct = [row["gender"] == row["true_gender"] for row in rows]
    assert metrics["gender_accuracy"] == pytest.approx(sum(correct) / 96)
    assert "name: lopo" in Path("año=1,2/config.yaml").read_text()


def test_trained_model_predicts_and_exports(cli, fgnet, model):
    assert cli("train", "--data", fgnet, "--out", "run", "experiment=sam").code == 0
    output = cli("predict", "--model", "run/model.safetensors", fgnet / "images").out
    ages = [float(row["age"]) for row in csv.DictReader(io.StringIO(output))]
    assert ages == pytest.approx([row["age"] for row in model.predict(fgnet)], abs=0.02)
    assert cli("export", "--model", "run/model.safetensors", "--out", "sam.pt").code == 0
    assert Path("sam.pt").stat().st_size > 0


def test_train_refuses_to_overwrite_results(cli, fgnet):
    cli("train", "--data", fgnet, "--out", "run")
    before = Path("run/model.safetensors").read_bytes()
    result = cli("train", "--data", fgnet, "--out", "run", "appearance=aam")
    assert result.code == 2
    assert result.err.count("\n") == 1
    assert "already holds a run" in result.err
    assert Path("run/model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("estimator=cubic", "Could not find 'estimator/cubic'"),
        ("appearance.components=0", "appearance.components must be an integer"),
        ("appearance.components=17", "at most 16"),
        ("+estimator.depth=3", "estimator.depth is not a setting"),
        ("protocol.folds=13", "at most 12"),
        ("trainer.accelerator=tpu", "trainer.accelerator must be one of"),
    ],
)
def test_evaluate_names_invalid_override(cli, fgnet, override, cause):
    result = cli("evaluate", "--data", fgnet, override)
    assert result.code == 2
    assert cause in result.err


@pytest.mark.parametrize(
    ("arguments", "excluded_module"), [("--help", "torch"), ("predict", "lightning")]
)
def test_command_avoids_slow_imports(model_file, fgnet, arguments, excluded_module):
    extra_arguments = ["--model", model_file, fgnet / "images"] if arguments == "predict" else []
    command = [sys.executable, "-X", "importtime", "-m", "ageflow", arguments, *extra_arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "ageflow.cli.main" in imports
    assert excluded_module not in imports


@pytest.mark.parametrize(
    "command",
    [
        "check",
        "evaluate",
        "train",
        "adapt --data d",
        "predict p",
        "landmarks p --out o",
        "render aged p --to 9 --out o",
    ],
)
def test_command_accepts_device_and_batch_size(command, capsys):
    options = make_parser().parse_args([*command.split(), "--device=cuda:1", "--batch-size=7"])
    assert (options.device, options.batch_size) == ("cuda:1", 7)
    with pytest.raises(SystemExit):
        make_parser().parse_args([*command.split(), "--device=tpu"])
    assert "must be auto, cpu, cuda or cuda:N, got 'tpu'" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["evaluate", "train"])
def test_command_refuses_missing_gpu(cli, fgnet, command):
    result = cli(command, "--data", fgnet, "--device", "cuda:99")
    assert (result.code, "CUDA finds" in result.err) == (2, True)
