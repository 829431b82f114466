"""Private: rewrites of the typed graph that hold for every kind of storage."""
