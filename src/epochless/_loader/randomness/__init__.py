"""Seeded draws in the trainer's process, where the program and its threads use the same global generators."""
