"""After a study: score its model, compare it with another's, talk to it, or hand over another trial."""
