"""The tests that ``on_ranks.py`` skips, since what they assert is true of one process only."""

from fnmatch import fnmatch

# A reason, and the beginnings of the tests' names under tests/.
_ALONE = {
    "it is about back ends, plans or programs, and not about arrays": """
        chem/ cli/ compute/ logic/ plan/ runtime/ testing/ comm/test_ test_
    """,
    "it counts kernels or bytes, or reads a description": """
        api/test_display api/test_functions.py::*one_pass api/test_functions.py::*to_fit
        storage/test_permutational_symmetry.py::test_symmetrisers
        sparse/test_sparse_expressions.py::test_a_profile sparse/test_sparse_options.py::*the_limit
        sparse/test_sparse_options.py::test_host_arrays
    """,
    "it hands an array to NumPy or pickle, which never gather one": """
        api/numpy_like/test_sharing api/numpy_like/test_other_libraries.py::test_autoray
        api/numpy_like/test_habits.py::*refused_update
        api/numpy_like/test_edges.py::test_an_export
    """,
    "it edits files, or starts threads or processes": """
        api/test_files arrays/test_lifetimes
    """,
    "it expects an exception that only one rank gets as it is": """
        api/numpy_like/test_edges.py::test_a_function_cannot_write
    """,
}


def reason_to_stay_alone(test):
    name = test.removeprefix("tests/")
    for reason, patterns in _ALONE.items():
        if any(fnmatch(name, f"{pattern}*") for pattern in patterns.split()):
            return reason
    return None
