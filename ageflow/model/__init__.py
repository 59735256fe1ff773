"""The complete model, its specification, its metadata and its file format."""
