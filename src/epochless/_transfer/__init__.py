"""Sending datasets and their edits to workers: code as well as data."""
