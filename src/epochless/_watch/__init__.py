"""Walking an object: what changed, applying that elsewhere, and a digest that is equal across processes.

An object can say how it is to be treated, through methods of its class:

    _epochless_handle_(self) -> str
        It counts by this name, not by its contents.
    _epochless_contents_(self) -> Hashable
        With the above: a cheap value that changes whenever the contents do.
    _epochless_digest_(self) -> bytes | None
        With the above: what stands for it in a portable digest, if anything can.
    _epochless_parts_(self) -> Iterable[str]
        Only these attributes count.
"""
