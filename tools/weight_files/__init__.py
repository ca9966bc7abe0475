"""Writes the single files that people have, for the tests and the benchmarks."""
