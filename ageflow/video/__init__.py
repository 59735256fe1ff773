"""Decoding, tracking and writing video, through PyAV."""
