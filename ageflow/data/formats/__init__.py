"""Landmark file formats. Each has `parse_records` and, if it is writable, `format_records`."""
