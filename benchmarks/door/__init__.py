"""Measures face recognition at a door: its accuracy, and the speed of the service."""
