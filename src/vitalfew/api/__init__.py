"""The Python interface: `sample`, `score`, `assess`, `Optimizer` and `load`."""
