"""Bytes by key: in shared memory, on disk and on a server. Knows nothing of torch."""
