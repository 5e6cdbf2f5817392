"""Generated programs under generated faults, judged against an oracle and a ledger of effects."""
