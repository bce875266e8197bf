"""The driver, which runs a study, and the events that it sends to observers."""
