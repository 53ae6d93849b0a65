"""wakegate lets AI agents sleep until something matters."""
