"""Profiles, experiments and the published figures, as data."""
