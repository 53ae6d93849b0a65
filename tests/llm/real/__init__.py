"""`make test-real-model`: the model tiers against llama.cpp. `make test` does not collect these files."""
