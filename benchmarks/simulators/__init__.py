"""Benchmarks on third-party simulators, against the best peer on each."""
