"""The stages that need a video's frames in order: redaction, tracking and the summary."""
