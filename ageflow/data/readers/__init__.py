"""Readers that turn directories, manifests and label tables into faces."""
