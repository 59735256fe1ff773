# @package _global_
# Lanitis's grid. With -m each point is a job; without, nested cross-validation selects one.
defaults:
  - override /estimator: som

estimator:
  grid_size: [5, 10, 15, 20, 25]
  age_ranges: [7, 9, 12]

hydra:
  sweeper:
    params:
      estimator.grid_size: 5,10,15,20,25
      estimator.age_ranges: 7,9,12
