"""Sources as tables of records: files in any format and place, Hub datasets and Python objects."""
