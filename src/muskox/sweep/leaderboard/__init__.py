"""Every method on equal terms, and a user's own beside them."""
