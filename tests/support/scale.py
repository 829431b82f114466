"""The multiple of their usual number of cases that the random tests run."""

import os

SCALE = int(os.environ.get("TILEWISE_TEST_SCALE", "1"))
