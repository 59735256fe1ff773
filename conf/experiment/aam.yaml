# @package _global_
defaults:
  - override /appearance: aam
  - override /estimator: quadratic
  - override /protocol: lopo

calibration:
  in_evaluate: false
