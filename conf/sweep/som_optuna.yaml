# @package _global_
# An Optuna search over the SOM's hyperparameters.
defaults:
  - override /estimator: som
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 20
    params:
      estimator.grid_size: range(5, 26)
      estimator.learning_rate: tag(log, interval(0.05, 0.9))
