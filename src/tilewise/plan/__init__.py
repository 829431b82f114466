"""Private: from a statement and its layouts to a list of tables. Knows no back end and no data."""
