"""Experiment trackers. Each is an extra, imported when a study starts, and none can fail the study."""
