"""Turns an untrusted `extraFilter` into SQL that reads only what the settings declare."""
