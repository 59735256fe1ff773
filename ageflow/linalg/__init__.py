"""Batched and out-of-core linear algebra."""
