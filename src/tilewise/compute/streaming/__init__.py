"""Host arrays computed on a device that cannot hold them, piece by piece."""
