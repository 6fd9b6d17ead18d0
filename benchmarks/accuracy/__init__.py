"""Error of the default technique beside the best peer, at equal calls."""
