# Your own nn.Module, by `_target_` or by its registered `name`. Add its arguments as
# +estimator.KEY=VALUE. See docs/extending.md.
name: custom
_target_: null
_seed_: ${seed}
