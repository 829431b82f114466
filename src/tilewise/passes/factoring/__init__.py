"""Rearranges the sums of products in a traced program, so that they take less work.

``gather`` reads statements as polynomials in their operands, ``search`` factors those, and ``emit``
writes statements again.
"""
