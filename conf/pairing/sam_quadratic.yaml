# @package _global_
# On the sAM the quadratic is Bukar's sparse one.
estimator:
  squared_terms: 7
