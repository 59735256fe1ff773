# @package _global_
# Lanitis's grid. With -m each point is a job; without, nested cross-validation selects one.
defaults:
  - override /estimator: mlp

estimator:
  hidden_units: [10, 15, 20, 25]
  learning_rate: [0.2, 0.3]
  momentum: [0.5, 0.7, 0.9]

hydra:
  sweeper:
    params:
      estimator.hidden_units: 10,15,20,25
      estimator.learning_rate: 0.2,0.3
      estimator.momentum: 0.5,0.7,0.9
