"""An HTTP service of forms and JSON: its socket, key and limits. It knows nothing of faces."""
