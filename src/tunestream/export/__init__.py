"""A study in the forms that other tools open: a model folder, and an Optuna study."""
