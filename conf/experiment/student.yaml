# @package _global_
# DINOv2-small under strong degradations, for a GPU. Set tuning.teacher to distill a model into it.
defaults:
  - override /appearance: none
  - override /features: backbone
  - override /estimator: distribution
  - override /gender: ridge
  - override /tuning: end_to_end
  - override /protocol: holdout

texture:
  size: 32

features:
  backbone:
    size: 140
    span: 1.5
    components: null

tuning:
  epochs: 12
  batch_size: 256
  held_out: 0.07
  degradation: strong
  jitter: 0.03
  frozen_share: 0.25
  layer_decay: 0.85
  weight_decay: 0.05
  ema_decay: 0.998
  teacher_weight: 0.7
  start_photos: 3000
  rates:
    landmarks: 0
    backbone: 0.0001
