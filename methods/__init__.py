"""The built-in methods. NAME.toml describes a method and holds its presets; NAME.py holds its mathematics."""
