"""The default Hydra sweeper."""

import itertools
import math
from typing import override

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, ListConfig, OmegaConf

from ageflow.errors import AgeflowError

MAX_JOBS = 100_000


class GridSweeper(Sweeper):
    """Launches one job for each combination of the swept values.

    Args:
        params: Sweep overrides by key. The command line's take precedence.
        expand: Keys whose list of candidates is swept, unless the command line sets them.
    """

    def __init__(self, params: dict[str, str] | None, expand: list[str]) -> None:
        self.params, self.expand = params or {}, expand

    @override
    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context, task_function, config
        )

    @override
    def sweep(self, arguments: list[str]) -> None:
        assert self.config is not None
        assert self.hydra_context is not None
        assert self.launcher is not None
        configured = [f"{key}={values}" for key, values in self.params.items()] + [
            f"{key}={','.join(map(str, values))}"
            for key in self.expand
            if isinstance(values := OmegaConf.select(self.config, key), ListConfig)
        ]
        parser = OverridesParser.create(self.hydra_context.config_loader)
        axes = {
            override.get_key_element(): _list_choices(override)
            for override in parser.parse_overrides([*configured, *arguments])
        }
        if (job_count := math.prod(map(len, axes.values()))) > MAX_JOBS:
            raise AgeflowError(f"the sweep has {job_count} jobs, and the limit is {MAX_JOBS}")
        self.launcher.launch(list(itertools.product(*axes.values())), initial_job_idx=0)


def _list_choices(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise AgeflowError(f"{override.input_line}: a continuous range needs hydra/sweeper=optuna")
    values = itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1)
    if not (choices := [f"{override.get_key_element()}={value}" for value in values]):
        raise AgeflowError(f"{override.input_line}: the sweep has no values")
    return choices
