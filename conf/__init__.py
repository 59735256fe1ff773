"""Hydra's config groups, installed as `ageflow.conf`."""
