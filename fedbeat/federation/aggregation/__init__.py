"""From clients' replies to totals: checks, compression, merging and the server's step."""
