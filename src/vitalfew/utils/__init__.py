"""Errors, formatting, parallelism, progress and operating-system calls."""
