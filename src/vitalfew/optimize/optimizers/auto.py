"""Trust-region steps on a local model of each raw output."""

from vitalfew.data.strategy import Strategy
from vitalfew.optimize.dispatch import get_goal_handler
from vitalfew.optimize.interface import OptimizationProblem
from vitalfew.optimize.trust_region.iteration import TrustRegionOptimizer


def create_optimizer(problem: OptimizationProblem) -> Strategy:
    return TrustRegionOptimizer(problem, get_goal_handler(problem.goal).policy_type)


strategy = create_optimizer
