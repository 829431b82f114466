"""From a statement on fermionic arrays to plain statements, in which the signs are factors.

``steps`` cuts it up until no product has more than two fermionic factors. ``signs`` then checks the
legs of each step, and multiplies as few of its arrays as it can by the signs of their tiles.
"""
