"""Feature extractors that join shape and texture in a model's code."""
