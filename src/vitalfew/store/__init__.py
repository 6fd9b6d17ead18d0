"""Calls, stage artifacts and run manifests on disk."""
