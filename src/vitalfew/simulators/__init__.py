"""One protocol for every kind of simulator, the jobs that run them, and the parsing of their outputs."""
