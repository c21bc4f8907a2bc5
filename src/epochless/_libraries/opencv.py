"""OpenCV."""

from epochless._libraries.library import Library

LIBRARIES = [Library("cv2", random_functions=("randu", "randn", "randShuffle", "setRNGSeed"))]
