"""A reconstruction of PFNet (Scientific Reports 15:42793): progressive feature fusion.

See docs/explanation/papers.md.
"""
