"""Onboarding a site with unlabelled records, after the federation has gone offline."""
