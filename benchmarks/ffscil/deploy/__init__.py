"""Trained models that people use: opening, predicting, packing and teaching."""
