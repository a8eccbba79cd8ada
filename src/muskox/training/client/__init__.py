"""A client's round: its batches, its attack and its optimiser."""
