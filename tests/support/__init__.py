"""Servers, processes and waiting, shared by the tests and the benchmarks."""
