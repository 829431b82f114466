"""Plans small statements in one native call, so that a new shape costs microseconds.

The planner reads a recipe, which has no sizes, and its operands' layouts. It writes the result's
layout and a list of calls to kernels that take their sizes at run time (``binding``), or tables for
the kernels of another device (``tabling``). The modules that ``encoding`` lists are compiled by
``native.translate``, so they work on integers in one workspace, ``w``.
"""
