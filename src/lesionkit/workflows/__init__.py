"""Multi-step procedures that the public calls share."""
