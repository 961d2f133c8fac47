"""What keeps a run away from the real world: environment, database, clock and network."""
