"""The work of `evaluate`, `train` and `adapt`, and the files that each one writes."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ageflow.config.schema import Config
from ageflow.data.faces import FaceCollection
from ageflow.data.readers.tables import format_csv
from ageflow.evaluation.evaluate import evaluate
from ageflow.experiments.output_directory import MODEL_FILE
from ageflow.model.storage import load_model, save_model
from ageflow.training.adaptation import adapt
from ageflow.training.train import train
from ageflow.utils.files import write_atomically


@dataclass(frozen=True)
class TaskResult:
    """The outcome of one job.

    Attributes:
        value: The `Evaluation` or the `FaceModel`.
        metrics: The values that a sweep tabulates and optimizes.
        config: The config that ran.
        write: Writes the result files into an output directory.
    """

    value: Any
    metrics: Mapping[str, Any]
    config: Config
    write: Callable[[Path], None]


def _run_evaluation(faces: FaceCollection, config: Config) -> TaskResult:
    evaluation = evaluate(faces, config)

    def write_results(directory: Path) -> None:
        write_atomically(directory / "predictions.csv", format_csv(evaluation.predictions))
        metrics = json.dumps(evaluation.metrics, indent=2, allow_nan=False)
        write_atomically(directory / "metrics.json", metrics)

    return TaskResult(evaluation, evaluation.metrics, evaluation.config, write_results)


def _run_training(faces: FaceCollection, config: Config) -> TaskResult:
    model = train(faces, config)
    return TaskResult(
        model, model.metadata, config, lambda out: save_model(model, out / MODEL_FILE)
    )


def _run_adaptation(faces: FaceCollection, config: Config) -> TaskResult:
    model = adapt(load_model(config.trained.model, allow_import=config.allow_import), faces, config)
    return TaskResult(model, {}, config, lambda out: save_model(model, out / MODEL_FILE))


TASKS = {"evaluate": _run_evaluation, "train": _run_training, "adapt": _run_adaptation}
