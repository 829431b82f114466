from support.ranks import run_tests

FILES = [
    *(f"tests/api/test_{name}.py" for name in ("shaping", "foreach")),
    *(f"tests/storage/test_{name}.py" for name in ("diagonal", "generated", "nested")),
]
CASES = (
    "read_and_write or reshape or fusing or concatenate or random_einsums or statements or foreach "
    "or map_indexed or builder or its_own or random_products or updates or fail"
)


def test_the_same_results_on_two_ranks():
    run_tests(2, *FILES, "-k", f"({CASES}) and not reference and not cuda")
