"""Workers on a Ray cluster. Nothing here assumes a shared file system."""
