"""Finding the costly, fixed part of a dataset, which is cached, and the part that runs on every read.

    load → fixed steps → [cache] → random steps and what follows them → after=

    plan.py         builds a reader for each dataset in a nest, and says what is part of the identity
    known.py        libraries' datasets, whose transforms are attributes with known names
    statements.py   any other dataset: its `__getitem__` is cut in two at the first statement that may draw
    fast_calls.py   sends the rest's calls of pipelines through their fast forms
    pipelines.py    the fixed steps at the start of a `Compose`

All of this is decided from the code, before anything is loaded. `guard.py` checks it against what loads really do.
"""
