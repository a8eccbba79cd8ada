"""Masked sums, after Bonawitz et al. (2017)."""
