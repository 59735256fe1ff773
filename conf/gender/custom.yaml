# Settings in which gender's appearance model differs from age's.
appearance: {}
# As in estimator/custom.yaml.
estimator:
  name: custom
  _target_: null
  _seed_: ${seed}
