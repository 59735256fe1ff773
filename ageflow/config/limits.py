"""Limits that both the configuration and the data readers enforce."""

MAX_AGE = 125.0
