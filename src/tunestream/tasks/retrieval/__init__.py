"""What embeddings and rerankers share: their rows, mined negatives, and the metrics of a ranking."""
