"""Configuration, schedule and envelope: pure types and functions, with time passed in."""
