"""What changed in a source."""
