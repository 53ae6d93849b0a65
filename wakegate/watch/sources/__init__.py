"""The databases that are watched: one file a dialect."""
