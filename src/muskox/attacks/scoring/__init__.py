"""Attacks that only scoring uses. `evaluation/suites.py` decides which of them run."""
