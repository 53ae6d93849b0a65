"""Models and prompts."""
