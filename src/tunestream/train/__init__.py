"""Models, adapters, tasks and the training loop. Nothing here knows of the search."""
