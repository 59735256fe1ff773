# @package _global_
# CLIP's ViT-B/16, as a teacher for experiment=student and small_student.
defaults:
  - student

features:
  backbone:
    network: vit_base_patch16_clip_quickgelu_224.openai
    size: 192
    mirror: true

tuning:
  epochs: 5
  embed: true
  frozen_share: 0
  rates:
    backbone: 0.00005
