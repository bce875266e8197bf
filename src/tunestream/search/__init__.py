"""Search spaces, and the policies that choose the next segment from a study's history."""
