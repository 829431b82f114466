"""Where tiles are and where their elements lie: no data, no devices."""
