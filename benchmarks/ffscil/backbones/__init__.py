"""The networks that methods build on."""
