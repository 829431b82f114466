"""The FCIDUMP format of Knowles and Handy, as programs really write it."""

from tilewise.chem.fcidump.reader import read_fcidump

__all__ = ["read_fcidump"]
