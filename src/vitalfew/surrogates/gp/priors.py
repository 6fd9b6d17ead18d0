"""The priors of the global GPs. All their numbers are tuned.

Input i has log variances θᵢ: one per feature group of its main effect, and one per interaction mode. Under an
`AnovaPrior`, θᵢ ~ N(μ, `LOG_VARIANCE_COVARIANCE`) and μ ~ N(`compute_means`, `MEAN_COVARIANCE`), so the
inputs share information.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from vitalfew.surrogates.basis import FEATURE_GROUP_COUNT
from vitalfew.surrogates.gp.kernels import AnovaKernel, FeatureKernel, MaternKernel
from vitalfew.surrogates.gp.likelihood import Normal
from vitalfew.utils.arrays import Vector

# The indices in θᵢ of the interaction modes. An input enters the kernel through its main effect's mixture of
# feature groups, through the prior's fixed mixture, or through the learned shape of its main effect.
MAIN_EFFECT_MODE, FIXED_MIXTURE_MODE, SHAPE_MODE = range(FEATURE_GROUP_COUNT, FEATURE_GROUP_COUNT + 3)
LOG_VARIANCE_COUNT = SHAPE_MODE + 1

# For each entry of θᵢ: its roughness, and its parity about the middle of the range (1 is odd, -1 is even).
ROUGHNESS = np.array([0, 1, 2, 3, 3.7, 4.4, 1, 1.5, 1.5, 2.5, 1, 2, 1])
PARITY = np.array([1, -1, 1, -1, 1, -1, 1, 0, 0, -1, 0, 0, 0])
MEAN_COVARIANCE = 25 + 0.5 * np.outer(ROUGHNESS, ROUGHNESS) + 1.5**2 * np.eye(LOG_VARIANCE_COUNT)
# A factor model of θᵢ: a common factor, a roughness factor, a parity factor and independent deviations.
FACTOR_LOADINGS = np.array([np.full(LOG_VARIANCE_COUNT, 5.0), 0.6 * (ROUGHNESS - 1), PARITY])
LOG_VARIANCE_COVARIANCE = FACTOR_LOADINGS.T @ FACTOR_LOADINGS + 2.5**2 * np.eye(LOG_VARIANCE_COUNT)
MEAN_PRECISION = np.linalg.inv(MEAN_COVARIANCE)
LOG_VARIANCE_PRECISION = np.linalg.inv(LOG_VARIANCE_COVARIANCE)


@dataclass(frozen=True)
class Prior:
    # Stored in states.
    name: str
    kernel_class: type[FeatureKernel]
    interaction_modes: tuple[int, ...]
    # The variances of the first feature groups in `FIXED_MIXTURE_MODE`.
    fixed_mixture: tuple[float, ...]
    log_amplitude: Normal
    log_noise: Normal
    # Whether a few rows may be outliers.
    is_robust: bool

    @cached_property
    def padded_mixture(self) -> Vector:
        """`fixed_mixture`, with a zero for every other feature group."""
        return np.pad(self.fixed_mixture, (0, LOG_VARIANCE_COUNT - len(self.fixed_mixture)))


@dataclass(frozen=True)
class AnovaPrior(Prior):
    # The prior mean of the decrease in log variance per unit of roughness.
    decay: float
    # The prior means of the log variances of the tail features and of the interaction modes.
    tail_mean: float
    interaction_means: tuple[float, float, float]
    # Whether the fit learns shapes and selects explicit terms.
    has_explicit_terms: bool = True

    def compute_means(self, input_count: int) -> Vector:
        """Return the prior mean of μ."""
        tails = self.tail_mean - np.array([0, 1, 1, 2])
        return np.r_[-self.decay * ROUGHNESS[:6], tails, self.interaction_means] - np.log(input_count) - 1


# Many inputs with similar effect shapes, whose variances span decades: most simulators.
WARPED_ARD_PRIOR = Prior(
    name="dense",
    kernel_class=MaternKernel,
    interaction_modes=(FIXED_MIXTURE_MODE,),
    fixed_mixture=(1.0,),
    log_amplitude=Normal(-0.5, 1.0),
    log_noise=Normal(-8.0, 4.0),
    is_robust=False,
)
# A few active inputs with unrelated effect shapes: formulas, and models with many inactive inputs.
ANOVA_PRIOR = AnovaPrior(
    name="sparse",
    kernel_class=AnovaKernel,
    interaction_modes=(MAIN_EFFECT_MODE, FIXED_MIXTURE_MODE, SHAPE_MODE),
    fixed_mixture=(0.5, 0.25, 0.125, 0.06, 0.04, 0.02),
    log_amplitude=Normal(0.0, 1.5),
    log_noise=Normal(-10.0, 3.0),
    is_robust=False,
    decay=1.0,
    tail_mean=-3.0,
    interaction_means=(-1.0, -3.0, -1.0),
)
TERMLESS_PRIOR = replace(ANOVA_PRIOR, name="termless", has_explicit_terms=False)
ROBUST_PRIOR = replace(ANOVA_PRIOR, name="robust", is_robust=True)
# A few inputs with bilinear interactions, as in a Taylor series: rotated quadratics and ridge functions.
TAYLOR_PRIOR = replace(
    ANOVA_PRIOR,
    name="taylor",
    decay=1.3,
    interaction_means=(-4.0, 0.0, -4.0),
    fixed_mixture=(1.0, 0.02),
    log_amplitude=Normal(1.0, 1.2),
)
PRIORS_BY_NAME = {
    prior.name: prior for prior in (WARPED_ARD_PRIOR, ANOVA_PRIOR, TERMLESS_PRIOR, ROBUST_PRIOR, TAYLOR_PRIOR)
}
