"""Appearance models: the shared front end, the AAM, the sAM and the encoder."""
