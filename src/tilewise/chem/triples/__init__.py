"""The (T) correction, a slice of occupied triples at a time. The triples are never stored.

Both kinds of reference start from the same product, and divide by the same gaps:

    X = <id|ab> t[j,k,d,c] - t[i,l,a,b] <jk|lc>
    U = <ij|ab> t[k,c] + t[i,j,a,b] f[k,c]
    D = ε_i + ε_j + ε_k - ε_a - ε_b - ε_c

A closed shell follows Rendell, Lee and Komornicki (1991), with P summing over the six orders of the
pairs (i, a), (j, b), (k, c):

    W = P X
    Z = (4 W_abc + W_bca + W_cab - 2 W_acb - 2 W_bac - 2 W_cba) / D
    E = Σ (W + P U / 2) Z / 3

Spin orbitals follow Watts, Gauss and Bartlett (1993), with C summing over three cyclic orders:

    W = C X
    Z = (W_abc + W_bca + W_cab) / D
    E = Σ (W + C U) Z / 12

With d and l joined into one index p, X is a matrix product for each irrep and spin of p. A slice
is three such products, and one pass over them that gives its energy and writes nothing else.
"""

from tilewise.chem.triples.slices import Triples, tile_edge, triples_elements

__all__ = ["Triples", "tile_edge", "triples_elements"]
