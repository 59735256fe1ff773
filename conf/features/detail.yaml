detail:
  name: detail
  cells: 24
  # Average with the features of the mirror image.
  mirror: true
  # The number of components in the code, from the appearance model's type of subspace; null keeps
  # the whole feature. Their total variance is `weight`, against 1 for the appearance code.
  components: 10
  weight: 1.0
