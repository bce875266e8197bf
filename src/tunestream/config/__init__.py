"""The typed study, its units and its overrides."""
