"""`muskox sweep`: grids of runs, and the studies that reproduce the papers.

Only `local` and `worker` import PyTorch, so listing runs and writing tables is quick.
"""
