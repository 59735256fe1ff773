"""Validation of images and landmarks, and duplicate detection."""
