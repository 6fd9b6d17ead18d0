"""Fitted models. `fit.fit_surrogate` builds one, and `base.Surrogate` is its interface.

A number in this package is a tuned setting unless a comment derives it or cites its source.
"""
