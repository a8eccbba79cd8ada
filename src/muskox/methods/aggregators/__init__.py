"""The built-in server rules. Each file holds one, and gives it its name."""
