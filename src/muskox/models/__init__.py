"""Classifiers. Each takes pixels in [0, 1] and normalises them inside."""
