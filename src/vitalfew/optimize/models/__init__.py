"""Local models of a goal, and the encoded evaluations that they are fitted to."""
