"""The link of the Flower App, on the public API of Flower alone."""
