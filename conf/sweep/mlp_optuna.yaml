# @package _global_
# An Optuna search over the MLP's hyperparameters.
defaults:
  - override /estimator: mlp
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 50
    params:
      estimator.hidden_units: range(5, 41)
      estimator.learning_rate: tag(log, interval(0.01, 0.5))
      estimator.momentum: interval(0.3, 0.95)
