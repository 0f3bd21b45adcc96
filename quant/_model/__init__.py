"""`Model`, and what runs its graph on a batch."""
