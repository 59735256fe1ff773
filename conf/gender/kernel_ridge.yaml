# Settings in which gender's appearance model differs from age's.
appearance: {}
estimator:
  name: kernel_ridge
