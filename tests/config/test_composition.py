import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore

from ageflow.errors import AgeflowError
from ageflow.estimators import ESTIMATORS, Linear
from ageflow.training.config import make_config


def test_schema_converts_types_and_is_registered():
    assert make_config("data.name=2024").data.name == "2024"
    assert "ageflow_schema.yaml" in ConfigStore.instance().list("")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("seed=abc", "seed: Value 'abc' of type 'str' could not be converted to Integer"),
        ("calibration.coverage=2", "calibration.coverage must be a number above 0 and below 1"),
        ("+sead=1", "sead is not a setting"),
        ("+trainer.max_epoch=3", "trainer.max_epoch is not a setting"),
        ("trainer.max_epoch=3", "trainer.max_epoch"),
        ("trainer.precision=bf16-true", "trainer.precision must be one of"),
        ("trainer.strategy=fsdp", "trainer.strategy must be"),
        ("trainer.devices=[0,0]", "trainer.devices must list distinct"),
        ("tuning.epochs=3", "tuning=end_to_end"),
        ("+tuning.epochs=3", "tuning=end_to_end"),
        ("seed=${nowhere}", "seed: Interpolation key 'nowhere' not found"),
        ("estimator", "expected key=value"),
    ],
)
def test_make_config_names_invalid_key(override, message):
    with pytest.raises(AgeflowError) as error:
        make_config(override)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("override", "get_value", "expected"),
    [
        ("report.by=Größe", lambda config: config.report.by, "Größe"),
        ("report.by=[Größe,site]", lambda config: config.report.by, ["Größe", "site"]),
        ("data.columns.age=Âge (ans)", lambda config: config.data.columns["age"], "Âge (ans)"),
        ("data.columns.age=l'âge", lambda config: config.data.columns["age"], "l'âge"),
    ],
)
def test_unparsable_override_error_shows_working_quotes(override, get_value, expected):
    with pytest.raises(AgeflowError, match="cannot parse") as error:
        make_config(override)
    (suggestion,) = shlex.split(str(error.value).partition("the shell: ")[2])
    assert get_value(make_config(suggestion)) == expected


def test_tuning_devices_sets_trainer_devices():
    assert make_config("tuning=end_to_end", "tuning.devices=2").trainer.devices == 2
    with pytest.raises(AgeflowError, match="contradicts"):
        make_config("tuning=end_to_end", "tuning.devices=2", "trainer.devices=3")


def test_config_file_selects_component_and_yields_to_overrides():
    Path("own.yaml").write_text("seed: 3\nestimator: {name: mlp, epochs: 7, momentum: 0.1}")
    config = make_config("estimator.epochs=9", config_file="own.yaml")
    expected = make_config(
        "estimator=mlp", "estimator.epochs=9", "estimator.momentum=0.1", "seed=3"
    )
    assert config == expected
    assert make_config("estimator=linear", config_file="own.yaml").estimator == {"name": "linear"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "own.yaml"),
        ("- 1", "own.yaml: a config file must be a mapping"),
        ("defaults: 3", "own.yaml: defaults must be a list"),
        ("trainer: {max_epoch: 3}", "max_epoch"),
        ("sead: 3", "sead"),
    ],
)
def test_invalid_config_file_is_named(text, message):
    Path("own.yaml").write_text(text)
    with pytest.raises(AgeflowError, match=message):
        make_config(config_file="own.yaml")


def test_config_directory_adds_group_options_and_primary_configs(cli):
    Path("own/estimator").mkdir(parents=True)
    Path("own/estimator/knn.yaml").write_text("_target_: own.Knn\nk: 3")
    Path("own/study.yaml").write_text("defaults: [config, _self_]\nseed: 5")
    assert make_config("estimator=knn", config_dir="own").estimator["k"] == 3
    result = cli("train", "-cd", "own", "-cn", "study", "estimator=knn", "--cfg", "job")
    printed = yaml.safe_load(result.out)
    assert (printed["seed"], printed["estimator"]["k"], "hydra" in printed) == (5, 3, False)
    assert not Path("outputs").exists()


def test_registered_estimator_needs_no_yaml_file(monkeypatch):
    monkeypatch.setitem(ESTIMATORS["age"]._factories, "own_linear", Linear)
    assert make_config("estimator=own_linear").estimator == {"name": "own_linear"}


def test_make_config_works_inside_another_hydra_application(tmp_path):
    Path("outer.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path)):
        assert make_config("seed=2") == replace(make_config(), seed=2)
        assert compose("outer").answer == 42
