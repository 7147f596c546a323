"""The data pipeline: splits, caches, sampling and augmentation."""
