# @package _global_
# Component counts around Bukar's 8, 8 and 13. With -m each point is a job; without, nested
# cross-validation selects one.
appearance:
  shape_components: [5, 8, 11]
  texture_components: [8, 11, 14]
  components: [7, 10, 13]

hydra:
  sweeper:
    params:
      appearance.shape_components: 5,8,11
      appearance.texture_components: 8,11,14
      appearance.components: 7,10,13
