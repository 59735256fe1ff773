train: false
# A model file whose landmarker annotates the photos that have no landmarks in its scheme.
model: null
