"""Predictions of the fitted surrogates at points that were not evaluated."""
