"""Pareto fronts of real simulators: vitalfew's hypervolume, against the peers' with larger budgets."""
