"""Sensitivity analysis: from a table of inputs and outputs to scores with intervals."""
