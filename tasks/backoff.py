"""How often a run contacts the Prefect server. Prefect Cloud's smallest plan allows 250 requests a minute."""

from collections.abc import Iterator

MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 2.0, 15.0
BACKOFF_FACTOR = 1.5


def generate_intervals() -> Iterator[float]:
    """Yield the seconds between successive requests, without end."""
    interval = MIN_INTERVAL_SECONDS
    while True:
        yield interval
        interval = min(interval * BACKOFF_FACTOR, MAX_INTERVAL_SECONDS)
