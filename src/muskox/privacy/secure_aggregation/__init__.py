"""Masked sums, after Bonawitz et al. (2017). Start at `masker.py`."""

ROWS = "rows"  # among a site's words: those of which each row opens only if several sites add to it
