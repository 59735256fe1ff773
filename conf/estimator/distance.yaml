name: distance
soft: false
