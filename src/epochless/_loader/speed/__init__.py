"""What the measured times mean: their sums, the advice of `stats()`, and `num_workers="auto"`."""
