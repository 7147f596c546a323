"""What the formats that store polygons and boxes have in common."""
