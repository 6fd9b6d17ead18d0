"""The function of each stage."""
