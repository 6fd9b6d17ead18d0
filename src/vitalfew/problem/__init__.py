"""The definition of a problem: its variables, input constraints, expressions, outputs and objectives."""
