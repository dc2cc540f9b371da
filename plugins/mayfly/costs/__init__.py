"""The monthly budgets, and the ledger of what has been spent under them."""
