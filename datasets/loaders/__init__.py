"""The data sets. NAME.toml describes one, and NAME.py has its `load` function."""
