tuned:
  # The model whose fine-tuned backbone is used: a file, or shipped.
  model: shipped
  # The side of the view in pixels; null is the size that it was fine-tuned at.
  size: null
  components: 10
  weight: 1.0
