# @package _global_
# The recipe of the shipped model. scripts/build_shipped.py runs it for two rounds.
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
    # As tight as UTKFace's crops, so that it learns on real pixels.
    size: 112
    span: 1.2
    components: null

tuning:
  epochs: 4
  rank: 96
  held_out: 0.07
  jitter: 0.03
  start_photos: 1500
  rates:
    landmarks: 0
    backbone: 0.00004
