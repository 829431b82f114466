"""One rank's share of a statement on spread arrays: local tables, and transfers between them.

A plan is a pure function of the request, the rank and the number of ranks. Each rank works out
what it sends and what it receives from the same global layouts, so the two ends always agree.
"""
