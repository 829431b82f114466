"""Tensors of tensors, as one block-sparse tensor on which the ordinary planner works.

An outer axis has tiles of edge 1, and an inner axis has one tile for each extent that occurs along
it. So an element is the one tile at its outer position and its inner extents, and two elements meet
in a product exactly if their extents agree.
"""
