"""Before round 1: the settings, the data, the first model, and what a resume checks."""
