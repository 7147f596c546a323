"""The public datasets: where they come from, and the standard split."""
