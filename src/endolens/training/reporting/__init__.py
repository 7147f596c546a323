"""What a run reports: progress, TensorBoard events, figures and provenance."""
