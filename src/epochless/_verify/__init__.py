"""May this load be stored, or run in a thread? One verdict, with a reason, from what the load really did."""
