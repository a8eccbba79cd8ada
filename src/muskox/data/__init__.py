"""Reading images, and dividing them among clients."""
