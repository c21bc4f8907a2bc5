"""Stores in shared memory, and how processes find them."""
