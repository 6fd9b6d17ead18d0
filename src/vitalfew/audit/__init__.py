"""Inspecting, verifying, exporting and cleaning recorded runs, from the store alone."""
