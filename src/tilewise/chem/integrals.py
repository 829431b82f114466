"""The blocks of integrals that the equations read, on the device.

Indices i, j, k, l are occupied and a, b, c, d virtual. Blocks are in physicists' order:
``ovvv["k,a,c,d"]`` is <ka|cd> = (kc|ad).
"""

from dataclasses import dataclass

import numpy as np

import tilewise as tw
from tilewise.chem.hamiltonian import Floats, Hamiltonian
from tilewise.chem.orbitals import NEGLIGIBLE_FOCK, Space


@dataclass(frozen=True, eq=False)
class Integrals:
    """Everything but the four-virtual block, which ``Ladder`` holds."""

    e_occupied: tw.Array
    e_virtual: tw.Array
    foo: tw.Array
    fov: tw.Array
    fvv: tw.Array
    oooo: tw.Array
    ooov: tw.Array
    oovv: tw.Array
    ovov: tw.Array
    ovvv: tw.Array
    loovv: tw.Array  # 2 <ij|ab> - <ij|ba>
    hartree_fock: bool  # whether fov is negligible


def make_integrals(hamiltonian: Hamiltonian, fock: Floats, o: Space, v: Space) -> Integrals:
    """Unpack the blocks onto the current device."""
    co, cv = (space.coefficients(hamiltonian.orbitals) for space in (o, v))
    fov = co.T @ fock @ cv
    oovv, loovv = _block(hamiltonian, o, o, v, v), tw.Array()
    loovv["i,j,a,b"] = 2 * oovv["i,j,a,b"] - oovv["i,j,b,a"]
    return Integrals(
        e_occupied=tw.asarray(o.energies),
        e_virtual=tw.asarray(v.energies),
        foo=tw.asarray(co.T @ fock @ co),
        fov=tw.asarray(fov),
        fvv=tw.asarray(cv.T @ fock @ cv),
        oooo=_block(hamiltonian, o, o, o, o),
        ooov=_block(hamiltonian, o, o, o, v),
        oovv=oovv,
        ovov=_block(hamiltonian, o, v, o, v),
        ovvv=_block(hamiltonian, o, v, v, v),
        loovv=loovv,
        hartree_fock=bool(np.abs(fov).max() < NEGLIGIBLE_FOCK),
    )


def _block(hamiltonian: Hamiltonian, *spaces: Space) -> tw.Array:
    first, *others = (space.source for space in spaces)
    q, r, s = np.ix_(*others)
    values = np.empty([len(space.source) for space in spaces])
    # One slab at a time, since the table of positions is as large as what it selects.
    for slab, p in zip(values, first, strict=True):
        slab[...] = hamiltonian.repulsion(p, r, q, s)
    block = tw.asarray(values, copy=None)
    for name, space in zip("pqrs", spaces, strict=True):
        if space.rotation is not None:
            old, rotation, block = block, tw.asarray(space.rotation), tw.Array()
            block["p,q,r,s"] = old["p,q,r,s".replace(name, "x")] * rotation[f"x,{name}"]
    return block
