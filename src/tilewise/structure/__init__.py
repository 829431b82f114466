"""Private: where tiles are and where their elements lie. No data, no devices."""
