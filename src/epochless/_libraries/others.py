"""Libraries of which one or two things are known, Python's own among them."""

from epochless._libraries.library import Library, named_like_a_draw

LIBRARIES = [
    Library("lmdb", shareable=("Environment", "_Database")),
    Library("polars", shareable=("DataFrame", "Series")),
    *(Library(package, draws=lambda cls: cls.__name__ != "Compose") for package in ("audiomentations", "imgaug")),
    *(Library(package, draws=named_like_a_draw) for package in ("kornia", "torchaudio", "torchio")),
    Library("zipfile", inner_state={"ZipFile": {"_fileRefCnt"}}, shareable=("ZipFile",)),
]
