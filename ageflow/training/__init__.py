"""Fitting models: configuration, the data module, closed-form fits and fine-tuning."""
