"""verl's FSDP training engine, extended."""
