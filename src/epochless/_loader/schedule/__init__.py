"""Which batch comes next, and where a pass stands. No sockets and no processes."""
