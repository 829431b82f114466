"""Write the molecules beside this script, and PySCF's figures for them. Needs PySCF."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyscf
from pyscf import ao2mo, cc, gto, lib, scf
from pyscf.tools import fcidump
from scipy.linalg import block_diag

HERE = Path(__file__).parent
WATER = "O 0 0 0.1173; H 0 0.7572 -0.4692; H 0 -0.7572 -0.4692"
# Geometry in ångström, basis, point group, frozen orbitals.
MOLECULES = {
    "h2": ("H 0 0 0; H 0 0 0.74", "sto-3g", "D2h", 0),
    "helium": ("He", "sto-3g", "D2h", 0),
    "neon": ("Ne", "6-31g", "D2h", 1),
    "n2_stretched": ("N 0 0 0; N 0 0 1.7", "sto-3g", "D2h", 2),
    "o2_singlet": ("O 0 0 0; O 0 0 1.2", "sto-3g", "D2h", 8),
    "water_stretched": ("O 0 0 0; H 0 1.2 0.95; H 0 -1.2 0.95", "6-31g", "C2v", 1),
}
# The same, then the kind of reference and 2S.
OPEN_SHELLS = {
    "hydroxyl_uhf": ("O 0 0 0; H 0 0 0.9697", "6-31g", "C2v", 0, scf.UHF, 1),
    "methylene_rohf": ("C 0 0 0; H 0 0.99 0.42; H 0 -0.99 0.42", "6-31g", "C2v", 1, scf.ROHF, 2),
}


def converged(field):
    return field.run(conv_tol=1e-13, conv_tol_grad=1e-10, max_cycle=300)


def solved(field, frozen):
    solver = cc.CCSD(field, frozen=frozen).run(conv_tol=1e-13, conv_tol_normt=1e-10, max_cycle=500)
    assert solver.converged
    return solver


def energies(field, frozen):
    case = {"frozen": frozen, "e_hf": field.e_tot, "e_mp2": 0, "e_ccsd": 0, "e_triples": 0}
    if frozen < field.mol.nelectron // 2 < field.mol.nao:
        solver = solved(field, frozen)
        case |= {"e_mp2": solver.emp2, "e_ccsd": solver.e_corr, "e_triples": solver.ccsd_t()}
    return case


def store(name, text):
    (HERE / f"{name}.fcidump.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def write_restricted(name, field):
    plain = HERE / f"{name}.fcidump"
    fcidump.from_scf(field, str(plain), tol=1e-13, molpro_orbsym=True)
    store(name, plain.read_text())
    plain.unlink()


def write_unrestricted(name, field):
    """In Molpro's layout, which needs the same irrep for an orbital of either spin."""
    irreps = field.get_orbsym()
    orders = [np.argsort(row, kind="stable") for row in irreps]
    a, b = (c[:, order] for c, order in zip(field.mo_coeff, orders, strict=True))
    pairs = [(p + 1, q + 1) for p, q in zip(*np.tril_indices(len(a)), strict=True)]
    labels, molecule = ",".join(map(str, irreps[0][orders[0]])), field.mol
    lines = [f"&FCI NORB={len(a)},NELEC={molecule.nelectron},MS2={molecule.spin},"]
    lines.append(f"ORBSYM={labels},IUHF=1 /")

    def section(entries):
        lines.extend(f"{x:.16e} {p} {q} {r} {s}" for x, p, q, r, s in entries if abs(x) > 1e-13)
        lines.append("0.0 0 0 0 0")

    for left, right in ((a, a), (b, b), (a, b)):
        values = ao2mo.general(molecule, (left, left, right, right))
        kept = (x for x in np.ndindex(values.shape) if left is not right or x[0] >= x[1])
        section((values[pq, rs], *pairs[pq], *pairs[rs]) for pq, rs in kept)
    for c in (a, b):
        h = c.T @ field.get_hcore() @ c
        section((h[p - 1, q - 1], p, q, 0, 0) for p, q in pairs)
    store(name, "\n".join([*lines, f"{molecule.energy_nuc():.16e} 0 0 0 0\n"]))


def semicanonical(field, frozen):
    """PySCF's (T) takes ROHF orbitals as they are, and its MP2 leaves out the singles."""
    field, singles = field.to_uhf(), 0
    orbitals = []
    for c, fock, count in zip(field.mo_coeff, field.get_fock(), field.nelec, strict=True):
        f = c.T @ fock @ c
        spaces = slice(frozen, count), slice(count, None)
        (eo, uo), (ev, uv) = (np.linalg.eigh(f[space, space]) for space in spaces)
        orbitals.append(c @ block_diag(np.eye(frozen), uo, uv))
        singles += ((uo.T @ f[spaces] @ uv) ** 2 / (eo[:, None] - ev)).sum()
    field.mo_coeff = np.array(orbitals)
    return field, singles


def all_singlets(solver):
    """From the whole matrix, so that no iterative search can have missed one."""
    eom = solver.EOMEESinglet()
    product, diagonal = eom.gen_matvec(eom.make_imds())
    return np.sort(np.linalg.eigvals(product(list(np.eye(len(diagonal))))).real)[:30].tolist()


def main():
    cases, open_cases, singlets = {}, {}, {}
    for name, (atoms, basis, group, frozen) in MOLECULES.items():
        field = converged(scf.RHF(gto.M(atom=atoms, basis=basis, symmetry=group, verbose=0)))
        write_restricted(name, field)
        cases[name] = energies(field, frozen)
        if name in ("h2", "neon", "n2_stretched"):
            singlets[name] = all_singlets(solved(field, frozen))
    for name, (atoms, basis, group, frozen, kind, spin) in OPEN_SHELLS.items():
        field = converged(
            kind(gto.M(atom=atoms, basis=basis, symmetry=group, spin=spin, verbose=0))
        )
        (write_unrestricted if kind is scf.UHF else write_restricted)(name, field)
        field, singles = (field, 0) if kind is scf.UHF else semicanonical(field, frozen)
        open_cases[name] = energies(field, frozen)
        open_cases[name]["e_mp2"] += singles
    figures = {"cases": cases, "open_shells": open_cases, "singlets": singlets}
    text = json.dumps({"pyscf": pyscf.__version__, **figures}, indent=1)
    (HERE / "energies.json").write_text(text + "\n")

    # Off the origin, so that x has a totally symmetric part beside its own.
    molecule = gto.M(atom=WATER.replace(" 0 ", " 0.3 "), basis="6-31g", symmetry=True, verbose=0)
    field = converged(scf.RHF(molecule).density_fit("weigend"))
    c, (p, q) = field.mo_coeff, np.tril_indices(molecule.nao)
    np.savez_compressed(
        HERE / "water_fitted.npz",
        one_electron=c.T @ field.get_hcore() @ c,
        two_electron=(c.T @ lib.unpack_tril(field.with_df._cderi) @ c)[:, p, q],
        core_energy=molecule.energy_nuc(),
        irreps=field.get_orbsym(),
        dipole=c.T @ molecule.intor("int1e_r") @ c,
        density=solved(field, 1).make_rdm1(),
        **energies(field, 1),
    )


if __name__ == "__main__":
    main()
