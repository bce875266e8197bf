"""A model with a classification head."""
