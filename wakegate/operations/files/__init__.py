"""Routines as files."""
