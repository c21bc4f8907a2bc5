"""`check`: a short trial of a dataset with and without the cache.

trials.py   reads it in forked processes, so that nothing in this one changes
steps.py    where the time goes, by step
report.py   the verdict, as text and as a table
"""
