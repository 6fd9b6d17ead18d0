"""The optimizers, their local models, the analysis of their results, and the reduced problem."""
