"""Runs statements: settings, the plan cache, and the executor."""
