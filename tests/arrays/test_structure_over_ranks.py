from on_ranks import run_tests

PAGES = ("shaping", "diagonal", "generated", "foreach", "nested")
CASES = (
    "read_and_write or reshape or fusing or concatenate or random_einsums or statements or foreach "
    "or map_indexed or builder or its_own or random_products or updates or fail"
)


def test_the_same_results_on_two_ranks():
    files = [f"tests/arrays/test_{page}.py" for page in PAGES]
    run_tests(2, *files, "-k", f"({CASES}) and not reference and not cuda")
