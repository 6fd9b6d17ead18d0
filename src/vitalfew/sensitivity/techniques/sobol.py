"""Sobol' indices by pick and freeze. A and B are independent points, and ABᵢ is A with xᵢ taken from B.

    total  Tᵢ = mean[(f(ABᵢ) - f(A))²] / 2 var(y)     (Jansen)
    main   Sᵢ = mean[f(B) (f(ABᵢ) - f(A))] / var(y)   (Saltelli and others), with y centered

Jansen, M. J. W. (1999). Analysis of variance designs for model output. Computer Physics Communications 117,
    35-43.
Saltelli, A., Annoni, P., Azzini, I., Campolongo, F., Ratto, M. and Tarantola, S. (2010). Variance based
    sensitivity analysis of model output. Design and estimator for the total sensitivity index. Computer
    Physics Communications 181, 259-270.
"""

from typing import Any

import numpy as np
from scipy.special import stdtr

from vitalfew.designs.pick_freeze import MIN_REPLICATES, build_pick_freeze_design
from vitalfew.sensitivity.design_checks import (
    check_difference_counts,
    format_noise_warnings,
    format_std_warnings,
)
from vitalfew.sensitivity.output_dataset import OutputDataset
from vitalfew.sensitivity.technique import DesignRequest, Estimate, IndexOptions, StructuredDesign, Technique
from vitalfew.sensitivity.uncertainty import compute_replicate_errors, draw_indices, has_significant_effect
from vitalfew.surrogates.sobol import estimate_main_variance, estimate_total_variance
from vitalfew.utils.arrays import Matrix

# The stored key of the layout: the pairs of points in each independently scrambled replicate.
REPLICATE_SIZE_KEY = "replicate"


def build_design(request: DesignRequest, options: IndexOptions) -> tuple[Matrix, dict[str, Any]]:
    groups = request.space.groups
    pair_count = request.budget // (len(groups) + 2)
    points, replicate_size = build_pick_freeze_design(
        groups, pair_count, request.seed, is_replicated=request.with_std
    )
    return points, {REPLICATE_SIZE_KEY: replicate_size}


def estimate_indices(dataset: OutputDataset, options: IndexOptions, with_std: bool) -> Estimate:
    assert dataset.layout is not None
    # The output is standardized, so partial variances are indices.
    y = dataset.y.reshape(-1, len(dataset.groups) + 2)
    f_a, f_b, f_ab = y[:, :1], y[:, 1:2], y[:, 2:]
    is_total = options.index == "total"
    terms = estimate_total_variance(f_ab - f_a) if is_total else estimate_main_variance(f_b, f_ab - f_a)
    pair_count, usable_counts = len(terms), np.isfinite(terms).sum(axis=0)
    check_difference_counts("sobol", dataset, usable_counts)
    indices = np.nanmean(terms, axis=0)
    deviations = np.nan_to_num(terms - indices) * pair_count / usable_counts

    draws, warnings = None, format_std_warnings(with_std, pair_count, MIN_REPLICATES, "pairs of points")
    if with_std and not warnings:
        replicate_size = dataset.layout[REPLICATE_SIZE_KEY]
        if replicate_size >= pair_count:
            # A design built without std is one replicate. Treating its pairs as independent is conservative.
            replicate_size = 1
        replicates = deviations.reshape(-1, replicate_size, len(indices)).mean(axis=1)
        draws = draw_indices(indices, compute_replicate_errors(replicates), dataset.seed)
    if is_total:
        return Estimate(indices, draws, bool(indices.any()), warnings + format_noise_warnings(indices))
    standard_errors = np.maximum(np.linalg.norm(deviations, axis=0) / pair_count, 1e-300)
    p_values = stdtr(np.maximum(usable_counts - 1, 1), -indices / standard_errors)
    return Estimate(indices, draws, has_significant_effect(p_values), warnings)


TECHNIQUE = Technique(
    name="sobol",
    summary="Sobol' indices by pick and freeze: no model and no bias, many calls",
    estimate=estimate_indices,
    min_rows=lambda input_count, options, with_std: (MIN_REPLICATES if with_std else 2) * (input_count + 2),
    min_rows_text="4(p + 2); 2(p + 2) without std",
    index_name="Sobol' index",
    options=IndexOptions,
    structured_design=StructuredDesign(build_design),
    failure_effect="the differences that use it",
    is_joint=True,
)
