defaults:
  - appearance
  - age
  - _self_

name: both
