"""The public names, which join the cache to the loader, and what a process sets up when it imports them."""
