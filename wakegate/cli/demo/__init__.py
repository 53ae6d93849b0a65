"""`wakegate demo`: the real daemon on a temporary ticket queue."""
