"""The study file: its schema, and reading and writing it."""
