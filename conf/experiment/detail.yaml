# @package _global_
# The most accurate configuration with no pretrained network.
defaults:
  - override /appearance: aam
  - override /features: detail
  - override /estimator: kernel_ridge
  - override /gender: kernel_ridge
  - override /protocol: lopo

appearance:
  shape_components: 30
  texture_components: 60
  components: 90

features:
  detail:
    components: null
