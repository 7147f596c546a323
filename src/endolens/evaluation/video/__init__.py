"""Scoring the findings of a video against its boxes or masks."""
