# @package _global_
# These are not in config.yaml, whose own overrides no experiment or sweep could replace.
defaults:
  - override /hydra/sweeper: ageflow
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  # The command sets run.dir and sweep.dir to --out. It writes the resolved config itself, after it
  # has checked that the directory holds no other run.
  output_subdir: null
