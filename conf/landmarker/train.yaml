train: true
model: null
# With at most 300 faces, start from the shipped landmarker, unless it was trained on any of them.
transfer: true
