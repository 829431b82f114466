"""Arrays in HDF5 files and in pickles; docs/files.md gives the format."""
