"""Scoring a model that muskox did not train."""
