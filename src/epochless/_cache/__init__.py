"""cached, memoize and the shared containers."""
