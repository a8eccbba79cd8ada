"""Finding the faces in a photo, and cutting them out aligned."""
