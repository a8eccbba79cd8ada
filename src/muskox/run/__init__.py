"""Whole jobs: training a run, loading it, evaluating it and reporting on it."""
