# @package _global_
defaults:
  - override /appearance: sam
  - override /estimator: quadratic
  - override /protocol: lopo

calibration:
  in_evaluate: false
