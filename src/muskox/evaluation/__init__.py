"""Measuring how much accuracy survives attack."""
