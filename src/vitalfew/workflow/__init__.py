"""The stage graph of a study, its runner and cache keys, and the record of each run."""
