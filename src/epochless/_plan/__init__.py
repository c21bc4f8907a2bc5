"""Finding the costly, fixed part of a dataset, which is cached, and the part that runs on every read.

    load → fixed steps → [cache] → random steps and what follows them → after=

    plan.py         chooses a reader for each dataset in a nest, and says what is part of the identity
    known.py        libraries' datasets, whose transforms are attributes with known names
    cutting.py      any other dataset: its `__getitem__` is cut in front of the first statement that may vary
    cut.py          the result, and how it is run
    fast_calls.py   sends the rest's calls of pipelines through their fast forms
    pipelines.py    the fixed steps at the start of a `Compose`

All of this is read from the code before anything is loaded, so it only proposes. `_verify` judges what loads do.
"""
