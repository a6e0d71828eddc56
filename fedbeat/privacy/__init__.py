"""The mechanisms of privacy: masks, noise, the accountant and the ledger."""
