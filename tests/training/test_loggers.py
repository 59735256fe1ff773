import csv
import json
import logging
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import ageflow
from ageflow.errors import AgeflowError

QUICK = "protocol=two_fold", "calibration.enabled=false", "gender=none"
TUNING = "tuning=end_to_end", "tuning.epochs=5", "tuning.augment=false", *QUICK
GRADIENT_MODULE = (
    "estimator=custom",
    "estimator._target_=torch.nn.LazyLinear",
    "+estimator.out_features=1",
)


class FitObserver(Callback):
    """Keeps each fit's `Trainer`."""

    def __init__(self):
        self.trainers = []

    def on_fit_start(self, trainer, module):
        self.trainers.append(trainer)


def read_column(directory, name):
    rows = csv.DictReader(Path(directory, "metrics.csv").read_text().splitlines())
    return [float(row[name]) for row in rows if row[name]]


def test_loggers_record_config_metrics_and_curve_under_output_directory(cli, fgnet):
    overrides = "estimator=mlp", "estimator.epochs=30", "logger=[csv,tensorboard]"
    assert cli("evaluate", "--data", fgnet, "--out", "run", *QUICK, *overrides).code == 0
    mae = json.loads(Path("run/metrics.json").read_text())["mae"]
    assert read_column("run/csv/version_0", "mae") == [mae]
    hyperparameters = yaml.safe_load(Path("run/csv/version_0/hparams.yaml").read_text())
    assert hyperparameters["estimator"]["epochs"] == 30
    events = EventAccumulator("run/tensorboard/version_0").Reload()
    losses = [event.value for event in events.Scalars("mlp/loss")]
    assert losses == pytest.approx(read_column("run/csv/version_0", "mlp/loss"))
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 2
    assert [event.value for event in events.Scalars("mae")] == pytest.approx([mae])
    assert b"estimator/epochs" in b"".join(events.PluginTagToContent("hparams").values())
    assert {path.name for path in Path().iterdir()} == {"fgnet", "run"}


@pytest.mark.parametrize("prefix", ["", "trainer."])
def test_logger_and_callback_are_instantiated_by_target(cli, fgnet, prefix):
    overrides = (
        f"+{prefix}logger._target_=lightning.pytorch.loggers.CSVLogger",
        f"+{prefix}callbacks={{stats:{{_target_:lightning.pytorch.callbacks.DeviceStatsMonitor}}}}",
        "trainer.profiler=simple",
    )
    assert cli("evaluate", "--data", fgnet, "--out", "run", *QUICK, *overrides).code == 0
    assert "DeviceStatsMonitor" in Path("run/lightning_logs/version_0/metrics.csv").read_text()
    assert "training_step" in Path("run/profiler/fit-0.txt").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["+trainer.max_epochs=3"], "trainer.max_epochs cannot affect this run"),
        (["estimator=mlp", "trainer.precision=bf16-mixed"], "trainer.precision cannot affect"),
        (["trainer.devices=2", "trainer.strategy=ddp"], "trainer.devices, trainer.strategy cannot"),
        ([*GRADIENT_MODULE, "trainer.limit_val_batches=1"], "trainer.limit_val_batches cannot"),
        (["+callbacks.t._target_=lightning.pytorch.callbacks.Timer"], "callbacks.t (Timer) cannot"),
        (["+callbacks.t._target_=absent.Timer"], "callbacks.t: cannot instantiate absent.Timer"),
        (["+logger._target_=torch.nn.ReLU"], "logger: torch.nn.ReLU is not a Lightning Logger"),
        (["trainer.logger=csv"], "trainer.logger must have a _target_"),
        (["trainer.profiler=fast"], "trainer.profiler must be one of"),
        ([*TUNING, "trainer.max_time=soon"], "trainer.max_time: Lightning rejects"),
        ([*TUNING, "trainer.limit_val_batches=0"], "trainer.limit_val_batches must be a number"),
        ([*TUNING, "trainer.check_val_every_n_epoch=6"], "must be at most the 5 epochs"),
        ([*TUNING, "trainer.val_check_interval=99"], "`val_check_interval` (99) must be less"),
        ([*TUNING, "trainer.num_nodes=2"], "start the command with srun or torchrun"),
    ],
)
def test_train_refuses_invalid_or_ineffective_setting(faces, config, overrides, message):
    with pytest.raises(AgeflowError) as error:
        ageflow.train(faces, config(*overrides))
    assert message in str(error.value)


def test_trainer_settings_reach_each_fine_tuning_fold(faces, config):
    overrides = "trainer.max_epochs=2", "trainer.accumulate_grad_batches=2", "tuning.batch_size=8"
    logger, observer = CSVLogger("logs"), FitObserver()
    ageflow.evaluate(faces, config(*TUNING, *overrides), logger=logger, callbacks=[observer])
    settings = [(each.current_epoch, each.accumulate_grad_batches) for each in observer.trainers]
    assert settings == [(2, 2), (2, 2)]
    columns = Path(logger.log_dir, "metrics.csv").read_text().splitlines()[0].split(",")
    curves = [name.removeprefix("fit_1/") for name in columns if name.startswith("fit_1/")]
    assert curves
    assert {*curves, "mae"} <= set(columns)


@pytest.mark.parametrize(
    "override",
    [
        "trainer.fast_dev_run=true",
        "trainer.max_steps=1",
        "trainer.max_time={milliseconds:1}",
        "trainer.precision=bf16-mixed",
    ],
)
def test_fine_tuning_gives_model_under_trainer_setting(faces, config, override):
    observer = FitObserver()
    model = ageflow.train(faces, config(*TUNING, "tuning.epochs=1", override), callbacks=[observer])
    (trainer,) = observer.trainers
    assert (
        trainer.precision == "bf16-mixed" if "precision" in override else trainer.global_step <= 1
    )
    if "fast_dev_run" not in override:
        assert len(model.metadata["tuning"]["held_out_errors"]) == 2


def test_user_checkpoint_and_early_stopping_coexist_with_built_in_ones(faces, config):
    callbacks = [ModelCheckpoint("own"), EarlyStopping("held_out_error", min_delta=1e9, patience=1)]
    model = ageflow.train(faces, config(*TUNING), callbacks=callbacks)
    assert len(model.metadata["tuning"]["held_out_errors"]) == 3
    assert len(list(Path("own").glob("*.ckpt"))) == 1


def test_callback_object_starts_each_fit_with_initial_state(faces, config):
    # No epoch can improve by `min_delta`, so each fit stops after `patience` more.
    callbacks = [observer := FitObserver(), EarlyStopping("train_loss", min_delta=1e9, patience=2)]
    overrides = *GRADIENT_MODULE, "gender=none", "calibration.folds=2"
    ageflow.train(faces, config(*overrides), callbacks=callbacks)
    assert [trainer.global_step for trainer in observer.trainers] == [3, 3]


def test_module_without_fit_learns_by_gradient_descent(faces, config):
    logger = CSVLogger("logs")
    optimizer = "+estimator._optimizer_.learning_rate=0.1", "trainer.max_epochs=60"
    settings = config(*GRADIENT_MODULE, *QUICK, *optimizer)
    mae = ageflow.evaluate(faces, settings, logger=logger).metrics["mae"]
    ages = torch.tensor([float(face.age) for face in faces])
    assert mae < nn.functional.l1_loss(ages, ages.median().expand_as(ages)) * 0.7
    losses = read_column(logger.log_dir, "custom/loss")
    assert len(losses) == 60
    assert losses[-1] < losses[0] / 2


def test_train_prints_no_banner_and_sets_no_log_level(faces, config, capfd):
    ageflow.train(faces, config(*QUICK))
    assert capfd.readouterr() == ("", "")
    assert logging.getLogger("lightning.pytorch").level == logging.INFO
    assert not logging.getLogger("lightning.pytorch.utilities.rank_zero").filters
