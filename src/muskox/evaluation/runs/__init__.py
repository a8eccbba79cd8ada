"""Scoring the model of a run folder."""
