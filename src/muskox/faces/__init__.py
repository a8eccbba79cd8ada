"""Recognising faces at a door: finding, aligning, enrolling, matching and serving."""
