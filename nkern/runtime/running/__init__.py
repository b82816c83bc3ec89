"""Runs a plan. A `Program` ties it to a call, its `Executable` binds the steps, and a `Ledger` follows one run."""
