"""A folder of pictures."""
