"""Change detection: what a dataset holds and reads, whether that has changed, and carrying changes to workers.

    tracker.py    a scan: walks the roots once, lets each cache advance, and gives a snapshot
      walk.py       the graph of objects, with the variables that `loading_code.py` finds the code to read
      readings.py   hashes of arrays and bulk data, each taken once in a scan
    compare.py    two snapshots: by identity for workers, by value for caches; same, changed or unknown
    patch.py      the changes as a message, which a worker applies once `baseline.py` has undone its own writes
    digest.py     an identity that is equal in every process and run

Our own objects are never entered. They say how they are to be treated through the protocols in `hooks.py`.
"""
