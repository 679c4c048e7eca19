"""One module for each cache that is measured. Each runs in an interpreter that has that cache."""
