# @package _global_
defaults:
  - override /appearance: aam
  - override /estimator: quadratic
  - override /protocol: two_fold

data:
  min_age: 0
  max_age: 35

calibration:
  in_evaluate: false
