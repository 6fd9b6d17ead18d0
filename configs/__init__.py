"""Example studies, each in a folder with its model."""
