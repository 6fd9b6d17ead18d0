"""The surrogate of a planned experiment, such as a factorial or a response-surface design."""
