"""The Hydra runner and sweeper, and their output directories."""
