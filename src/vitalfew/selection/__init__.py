"""Adaptive screening, the validation of scores, factor fixing, and its sequential test."""
