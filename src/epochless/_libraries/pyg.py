"""PyTorch Geometric."""

from epochless._libraries.library import Library, named_like_a_draw

LIBRARIES = [
    Library(
        "torch_geometric",
        inner_state={"InMemoryDataset": {"_data_list"}, "BaseStorage": {"_parent", "_cached_attr"}},
        derived={"InMemoryDataset": {"_data_list"}},
        draws=named_like_a_draw,
    )
]
