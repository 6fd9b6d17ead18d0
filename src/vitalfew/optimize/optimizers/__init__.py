"""One module for each value of `optimize.optimizer`, whose `strategy` takes an `OptimizationProblem`."""
