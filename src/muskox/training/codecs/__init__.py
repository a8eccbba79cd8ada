"""What a client sends, and how the server reads the sum."""
