"""From many stored samples to one batch."""
