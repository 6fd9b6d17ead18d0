"""One module for each technique, named after it, which defines a `TECHNIQUE` for the registry to find."""
