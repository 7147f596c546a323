"""High-bit-depth and multi-frame image files, and PNG encoding."""
