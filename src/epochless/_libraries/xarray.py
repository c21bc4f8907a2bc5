"""xarray."""

from epochless._libraries.library import Library

LIBRARIES = [
    Library(
        "xarray",
        inner_state={
            "AbstractDataStore": {"lock"},
            "BackendArray": {"lock"},
            "CachingFileManager": {"_lock", "_cache", "_manager_id", "_key", "_ref_counter"},
            "DataArray": {"_cache", "_close"},
            "Dataset": {"_cache", "_close"},
            "DataTree": {"_cache", "_close"},
        },
        loaded_lazily={"MemoryCachedArray": {"array"}},
        made_on_demand=("_attrs", "_encoding"),
    )
]
