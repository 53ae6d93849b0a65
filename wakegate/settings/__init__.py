"""The settings file: whatever holds a secret, names a host or runs code."""
