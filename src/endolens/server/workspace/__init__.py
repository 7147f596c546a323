"""The routes below `/api/workspace`, which the review page uses."""
