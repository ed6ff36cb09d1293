"""Companion studies on the harness. The core finds them by their TOML files, and imports none."""
