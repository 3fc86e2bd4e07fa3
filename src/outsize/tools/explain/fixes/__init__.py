"""What to change in the engine, or on the machine, that the user already has."""
