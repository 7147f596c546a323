"""The teacher: DINOv2 with a light convolutional head. It makes masks only."""
