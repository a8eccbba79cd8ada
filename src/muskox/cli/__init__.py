"""The command line. It imports PyTorch only once a command has work for it."""
