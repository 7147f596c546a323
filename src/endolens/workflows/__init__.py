"""Whole jobs that the command line and the viewer share."""
