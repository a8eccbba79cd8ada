"""Exporting a model, and predicting with it."""
