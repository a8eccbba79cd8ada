"""`muskox federation join`: a run that trains when its coordinator asks."""
