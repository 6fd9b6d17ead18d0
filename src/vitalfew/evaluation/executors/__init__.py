"""Where evaluations run: in local worker processes, or on a Dask cluster."""
