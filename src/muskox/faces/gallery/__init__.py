"""The gallery: its faces, the edits that people make, and its folder."""
