"""Technology mapping: from AIGER and genlib to a BLIF of cells."""
