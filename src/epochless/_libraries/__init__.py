"""What is known of installed libraries, one file each. A library that is missing here costs only speed.

Classes and functions are given by name, so nothing here imports a library before the program has.
"""

from epochless._code.authors import is_users, package_of
from epochless._libraries import (
    albumentations,
    arrays,
    h5py,
    hugging_face,
    monai,
    opencv,
    others,
    pandas,
    pillow,
    pyg,
    python,
    sound,
    timm,
    torchcodec,
    torchvision,
    volumes,
    web,
    xarray,
    zarr,
)
from epochless._libraries.library import Library

_FILES = [albumentations, arrays, h5py, hugging_face, monai, opencv, others, pandas, pillow, pyg, python, sound, timm]
_FILES += [torchcodec, torchvision, volumes, web, xarray, zarr]
ALL: dict[str, Library] = {library.package: library for file in _FILES for library in file.LIBRARIES}
UNKNOWN = Library("")


def library_of(cls: type) -> Library:
    """One that knows nothing for a class of the user's, whatever it inherits from."""
    return UNKNOWN if is_users(cls) else ALL.get(package_of(cls), UNKNOWN)
