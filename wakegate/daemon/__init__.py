"""The loops: take in edits, check what is due, deliver runs, keep house."""
