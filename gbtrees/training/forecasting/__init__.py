"""Training for the rows that come after the end of a dated table."""
