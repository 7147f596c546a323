"""EndoCaver (arXiv 2601.22537): a deblurring decoder that guides a segmentation decoder.

See docs/explanation/papers.md.
"""
