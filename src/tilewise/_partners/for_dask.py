"""Dask's arrays combine only with the types that it knows it can hold."""

from dask.array import register_chunk_type

from tilewise.arrays.array import Array

register_chunk_type(Array)
