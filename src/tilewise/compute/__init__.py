"""Back ends: memory and the three primitives, on each kind of device."""
