defaults:
  - ageflow_schema
  - hydra/ageflow
  - _self_
  - data: default
  - appearance: sam
  - features: null
  - estimator: quadratic
  - hierarchy: none
  - gender: svm
  - optional pairing: ${appearance}_${estimator}
  - landmarker: none
  - tuning: none
  - protocol: kfold
  - trainer: default
  - logger: null
  - experiment: null
  # The file given with --config.
  - config_file: null
  - sweep: null

seed: 0
# `evaluate` runs this many seeds, from `seed` up, and gives their mean and spread.
repeats: 1
# The metric that a job returns to the sweeper, and that ranks a sweep: a dotted key of metrics.json.
objective: mae

# The modules from which a model file may import its custom classes (--allow-import).
allow_import: []

# Lightning loggers and callbacks: one config with a _target_, or a mapping of them by name.
logger: {}
callbacks: {}

texture:
  size: 340
  colour: false

features: {}

# Intervals and probabilities, from out-of-fold errors over this many folds of the training subjects.
calibration:
  enabled: true
  in_evaluate: true
  coverage: 0.9
  folds: 5

report:
  # `evaluate` counts the minors whose estimate reaches the challenge age, and the adults whose does not.
  legal_age: 18
  challenge_age: 25
  # Columns of the data, each of whose values gets its own metrics.
  by: []

trained:
  # The model that `evaluate` scores as it is, or that `adapt` adapts: a file, or the word shipped.
  model: null
  # Whether `adapt` fits new estimators, as well as a new calibration.
  refit_heads: false

detector:
  # A copy of kornia's yunet_final.pth. With null, kornia downloads it.
  weights: null
  # Each photo is one face, so no detector is needed.
  one_face: false

# A list as the value of an appearance, estimator, hierarchy or gender key is a set of candidates.
# Nested cross-validation over this many folds selects one inside each training set.
selection:
  folds: 5

cache:
  enabled: true
  limit_gb: 4
