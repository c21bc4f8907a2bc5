"""The files behind an entry: finding them while it loads, and telling later whether they have changed."""
