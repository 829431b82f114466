"""One module of tests for each topic. They get the fixtures ``device`` and ``types``."""
