"""The figures of docs/results.md on exports, the unknown check and `muskox serve`."""
