"""Paths, files, tables and locks."""
