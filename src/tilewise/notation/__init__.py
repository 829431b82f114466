"""Private: index names, expression forms, and which names are summed where."""
