"""The commands that prepare, check and time a machine."""
