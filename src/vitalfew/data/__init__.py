"""Datasets of evaluations, the strategy protocol, and the statistics of raw outputs."""
