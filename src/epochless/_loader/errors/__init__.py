"""Samples that fail: naming them, finding those that end a worker, and `max_errors=`.

it raises           the worker leaves it out, and reports it with the batch       ─┐
it kills or hangs   its worker's batches become suspect, and are made again a      ├─▶ the ledger counts it at
                    sample at a time; a second death shows which one it is        ─┘   delivery, or raises
"""
