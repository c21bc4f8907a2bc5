"""What `seed=` must allow for: the program's own generators, its other threads, and other ranks."""
