"""Directory layouts of public data sets. Each module registers one in `base.LAYOUTS`."""
