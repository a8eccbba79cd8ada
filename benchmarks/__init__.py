"""Speed and growth of muskox. `python -m benchmarks --help` lists the options."""
