"""Libraries of which one or two things are known, Python's own among them."""

from epochless._libraries.library import Library, named_like_a_draw

_SHAREABLE = "_thread _weakrefset concurrent epochless lmdb logging multiprocessing queue threading tqdm weakref"

LIBRARIES = [
    *(Library(package, is_shareable=True) for package in _SHAREABLE.split()),
    *(Library(package, draws=lambda cls: cls.__name__ != "Compose") for package in ("audiomentations", "imgaug")),
    *(Library(package, draws=named_like_a_draw) for package in ("kornia", "torchaudio", "torchio")),
    Library("zipfile", inner_state={"ZipFile": {"_fileRefCnt"}}, is_shareable=True),
]
