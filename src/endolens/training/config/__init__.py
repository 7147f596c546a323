"""Training jobs, recipes and presets. This package does not import torch."""
