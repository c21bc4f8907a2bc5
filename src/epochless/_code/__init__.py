"""What code reads and writes, and whose it is: told from its bytecode and its source, without running it."""
