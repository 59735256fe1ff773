"""Face detection and landmark fitting."""
