"""timm."""

from epochless._libraries.library import IMAGE_ONLY, Library, named_like_a_draw

LIBRARIES = [
    Library(
        "timm",
        datasets={"timm.data.dataset.ImageDataset": IMAGE_ONLY},  # a missing target skips its transform and becomes -1
        is_fixed_class=lambda cls: cls.__name__ in ("MaybeToTensor", "MaybePILToTensor"),
        draws=named_like_a_draw,
    )
]
