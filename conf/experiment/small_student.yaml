# @package _global_
# MobileNetV3, stored whole, so that loading downloads nothing. Set tuning.teacher.
defaults:
  - student

features:
  backbone:
    network: mobilenetv3_large_100.ra_in1k
    size: 160

tuning:
  epochs: 30
  patience: 30
  batch_size: 512
  batch_norm: true
  layer_decay: 1
  teacher_weight: 0.8
  embed: true
  frozen_share: 0
  rates:
    backbone: 0.0015
