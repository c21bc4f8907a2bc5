"""What the rest needs of the operating system, of Python and of torch. It knows nothing of caches or loaders."""
