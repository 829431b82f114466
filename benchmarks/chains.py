"""Matrix product states: the programs of examples/ beside TeNPy's, on the same problems.

Each function prepares a run, and returns the call to be timed. That call returns another, which
gives the numbers to be compared.
"""

import logging
from itertools import islice

import numpy as np
import tenpy
from dmrg import dmrg, hamiltonian, neel_state
from tdvp import CUTOFF, magnetisation, tdvp
from tebd import tebd
from tenpy.algorithms.tdvp import SingleSiteTDVPEngine

import tilewise as tw
from benchmarks.hubbard import REPULSION, hubbard_chain

logging.disable(logging.WARNING)
PRODUCTS = 6  # with H, for each local problem of DMRG
STEP = 0.1


def _tenpy_model(sites, hubbard=False):
    chain = {"L": sites, "bc_MPS": "finite"}
    if hubbard:
        model = tenpy.FermiHubbardChain({**chain, "U": REPULSION, "cons_N": "N", "cons_Sz": "Sz"})
    else:
        model = tenpy.SpinChain({**chain, "S": 0.5, "conserve": "Sz"})
    neel = [("up", "down")[n % 2] for n in range(sites)]
    return tenpy.MPS.from_product_state(model.lat.mps_sites(), neel, unit_cell_width=sites), model


def _truncation(bond):
    return {"trunc_params": {"chi_max": bond, "trunc_cut": CUTOFF**0.5, "svd_min": None}}


def _magnetisation(state):
    """TDVP leaves the singular values half a step behind."""
    state.canonical_form()
    return state.expectation_value("Sz")


def our_dmrg(sites, bond, sweeps, hubbard):
    def run():
        model = hubbard_chain(sites) if hubbard else (hamiltonian(), neel_state(sites))
        *_, (energy, _, _) = islice(dmrg(*model, bond, CUTOFF, 0, PRODUCTS), sweeps)
        return lambda: energy

    return run


def tenpy_dmrg(sites, bond, sweeps, hubbard, combine=False):
    problem, lanczos = _tenpy_model(sites, hubbard), {"N_min": PRODUCTS, "N_max": PRODUCTS}
    settings = {"combine": combine, "diag_method": "lanczos", "lanczos_params": lanczos}

    def run():
        engine = tenpy.TwoSiteDMRGEngine(*problem, settings | _truncation(bond))
        for _ in range(sweeps):
            engine.sweep()
        return lambda: engine.update_stats["E_total"][-1]

    return run


def our_tebd(sites, bond, steps):
    def run():
        *_, state = islice(tebd(neel_state(sites), STEP, bond), steps)
        return lambda: magnetisation(state)

    return run


def tenpy_tebd(sites, bond, steps):
    state, model = _tenpy_model(sites)

    def run():
        _evolve_by_gates(state, model, bond, steps)
        return lambda: _magnetisation(state)

    return run


def _evolve_by_gates(state, model, bond, steps):
    """One step at a time, as a program does that measures after each."""
    engine = tenpy.TEBDEngine(state, model, _truncation(bond))
    engine.calc_U(2, STEP, type_evo="real")
    for _ in range(steps):
        engine.evolve(1, STEP)


def _entangled(sites, bond):
    """A state whose bonds are full."""
    state, model = _tenpy_model(sites)
    _evolve_by_gates(state, model, bond, 30)
    state.canonical_form()
    return state, model


def our_tdvp(sites, bond):
    state, M = _entangled(sites, bond)[0], []
    for n in range(sites):
        B = state.get_B(n).transpose(["vL", "p", "vR"])
        left, _, right = (
            tw.Axis(np.diff(leg.slices).tolist(), charges=leg.charges[:, 0].tolist())
            for leg in B.legs
        )
        # TeNPy lists ↓ first.
        axes, values = (left, hamiltonian().axes[2], right), B.to_ndarray()[:, ::-1]
        M.append(tw.asarray(values, tiles=axes, rule=tw.Rule((1, 1, -1), int(B.qtotal[0]))))

    def run():
        evolved = next(tdvp(hamiltonian(), M, STEP))
        return lambda: magnetisation(evolved)

    return run


def tenpy_tdvp(sites, bond):
    state, model = _entangled(sites, bond)
    # The last weight of its Lanczos basis, which is about our estimate of the error.
    settings = {"lanczos_params": {"P_tol": 1e-11}}

    def run():
        SingleSiteTDVPEngine(state, model, settings).evolve(1, STEP)
        return lambda: _magnetisation(state)

    return run
