"""How often intervals and verdicts are wrong on randomly generated cases."""
