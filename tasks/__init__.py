"""One thin Prefect task a stage."""

import os

# Prefect reports its use to its makers as it is imported, unless this is set.
os.environ.setdefault("DO_NOT_TRACK", "1")
