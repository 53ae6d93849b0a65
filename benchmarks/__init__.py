"""Benchmarks: each workload through the real daemon, beside its peers. `make bench` runs them."""
