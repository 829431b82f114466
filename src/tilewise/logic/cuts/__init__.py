"""Cut passes over an and-inverter graph."""
