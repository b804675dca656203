"""`ResidentCache`: attention that reads a bounded number of tokens from a long context."""
