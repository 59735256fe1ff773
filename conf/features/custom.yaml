custom:
  # Your own nn.Module, by `_target_` or by its registered `name`. Add its arguments as
  # +features.custom.KEY=VALUE. See docs/extending.md.
  name: custom
  _target_: null
  components: 10
  weight: 1.0
