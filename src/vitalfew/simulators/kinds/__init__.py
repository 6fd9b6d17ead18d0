"""One module for each kind of simulator, named after it, with a `SIMULATOR`. The registry finds them."""
