"""Atomic files, progress bars, threads, console output and the tensor cache."""
