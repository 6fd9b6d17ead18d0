"""The ask-and-tell loop, and the cached evaluation of its requests."""
