"""Segmenting a recorder's screen into the scope area, its surround, and panels."""
