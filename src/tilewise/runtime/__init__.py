"""Private: the settings, the plan cache and the executor, which run statements."""
