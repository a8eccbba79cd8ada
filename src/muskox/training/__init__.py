"""A training run: its setup, the round loop, the client's step and the server's step."""
