# @package _global_
# The most accurate configuration.
defaults:
  - override /appearance: aam
  - override /features: [detail, backbone, tuned]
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
  backbone:
    components: null
  tuned:
    components: null
    weight: 8.0
