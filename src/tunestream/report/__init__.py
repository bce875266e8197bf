"""The verdict, and every way of showing a study."""
