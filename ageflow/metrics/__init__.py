"""Error metrics and their confidence intervals."""
