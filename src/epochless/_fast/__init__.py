"""Fast forms of torchvision's and timm's common steps, which give the same bits and draw the same numbers.

pixels.py      an image as a cache entry holds it
picture.py     an image with crops, flips, padding and conversions noted down, to be done in one pass
geometry.py    the steps that move pixels
values.py      the steps that change their values
draws.py       the random numbers of those steps, for one sample or a whole batch
catalogue.py   which of the user's steps has a fast form, after `checks.py` has compared the two
pipeline.py    runs a pipeline: fast where it can, and the user's own steps in between
operations.py  the registry of single operations: `pillow_operations.py` and `tensor_operations.py` fill it
*kernels.py    the loops, which `loading.py` imports if Numba is there; without it no step has a fast form
"""
