"""The individual effects, as frozen parameter sets with a batched `apply`."""
