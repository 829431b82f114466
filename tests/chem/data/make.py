"""Write the molecules beside this script, and PySCF's energies for them. Needs PySCF."""

import gzip
import json
from pathlib import Path

import pyscf
from pyscf import cc, gto, scf
from pyscf.tools import fcidump

HERE = Path(__file__).parent
# Geometry in ångström, basis, point group, frozen orbitals.
MOLECULES = {
    "h2": ("H 0 0 0; H 0 0 0.74", "sto-3g", "D2h", 0),
    "helium": ("He", "sto-3g", "D2h", 0),
    "neon": ("Ne", "6-31g", "D2h", 1),
    "n2_stretched": ("N 0 0 0; N 0 0 1.7", "sto-3g", "D2h", 2),
    "o2_singlet": ("O 0 0 0; O 0 0 1.2", "sto-3g", "D2h", 8),
    "water_stretched": ("O 0 0 0; H 0 1.2 0.95; H 0 -1.2 0.95", "6-31g", "C2v", 1),
}


def main():
    cases = {}
    for name, (atoms, basis, group, frozen) in MOLECULES.items():
        molecule = gto.M(atom=atoms, basis=basis, symmetry=group, verbose=0)
        field = scf.RHF(molecule).run(conv_tol=1e-13, conv_tol_grad=1e-10, max_cycle=300)
        plain = HERE / f"{name}.fcidump"
        fcidump.from_scf(field, str(plain), tol=1e-13, molpro_orbsym=True)
        (HERE / f"{name}.fcidump.gz").write_bytes(gzip.compress(plain.read_bytes(), mtime=0))
        plain.unlink()
        case = {"frozen": frozen, "e_hf": field.e_tot, "e_mp2": 0, "e_ccsd": 0, "e_triples": 0}
        if frozen < molecule.nelectron // 2 < molecule.nao:
            solver = cc.CCSD(field, frozen=frozen)
            solver.run(conv_tol=1e-13, conv_tol_normt=1e-10, max_cycle=500)
            assert solver.converged
            case |= {"e_mp2": solver.emp2, "e_ccsd": solver.e_corr, "e_triples": solver.ccsd_t()}
        cases[name] = case
    text = json.dumps({"pyscf": pyscf.__version__, "cases": cases}, indent=1)
    (HERE / "energies.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
