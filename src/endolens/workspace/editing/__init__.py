"""The edits that a reader can make, and their application to a workspace."""
