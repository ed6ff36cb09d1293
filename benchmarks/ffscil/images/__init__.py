"""Data sets as the harness sees them, and the reading of image files."""
