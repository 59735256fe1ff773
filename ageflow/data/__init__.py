"""Images, landmarks and labels, read from files or generated."""
