"""Cross-validating a configuration, scoring a trained model, and checking a data set."""
