"""Typed configuration sections, and the validators that they use."""
