"""Making batches, in the trainer's process or in workers."""
