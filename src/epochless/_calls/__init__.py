"""The hook on calls: loading code runs as a copy that reports what it really calls, whatever that is named.

    rewrite.py       the rewrites of a syntax tree, which keep the order of evaluation
    hook.py          what the copy calls, and which callees run as such copies in their turn
    observation.py   what one load has done: draws, failures, files, and the source's own data that it has taken
    serving.py       a lighter hook, which serves the calls of `readers.py` on the `routes.py` to them
    callees.py       which function a call really runs
    chance.py        the functions whose results differ from call to call, by object

Nothing is patched for the whole process. A function without its source runs as it is.
"""
