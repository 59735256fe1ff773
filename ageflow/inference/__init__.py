"""Prediction from images to result rows."""
