"""What a simulator's results depend on: its fingerprint, and the files and variables that it reads."""
