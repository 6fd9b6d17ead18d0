"""Designs of experiments: the points at which the simulator is evaluated."""
