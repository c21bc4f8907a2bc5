"""What travels between the trainer and a worker, and how."""
