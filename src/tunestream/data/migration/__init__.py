"""What release 0.1.0 stored about data. It read a source in blocks, which its holdouts and positions rest on.

Every number in this package is that release's, and must never change.
"""
