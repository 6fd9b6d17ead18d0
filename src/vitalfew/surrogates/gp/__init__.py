"""Gaussian processes (GPs).

The core is `posterior`, `likelihood`, `transforms`, `kernels` and `local_kernels`. A family of GPs adds a
prior and a fit schedule to it: `warped_ard` and `anova` here, which `fitting` stacks into the default
surrogate, and the optimizer's local and shared-kernel GPs in `vitalfew.optimize.models`.
"""
