_target_: ageflow.experiments.sweeper.GridSweeper
# Sweep overrides by key, as in Hydra's basic sweeper.
params: null
# Keys whose list of candidates is expanded into one job per value.
expand: []
