"""Models that need their training rows, and the rows on which a student learns from them."""
