"""Tables that label the pictures in a folder."""
