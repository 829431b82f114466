"""Conservation rules and permutational symmetry, as users declare and use them."""
