"""Training a fitted model further on new rows, and making it smaller."""
