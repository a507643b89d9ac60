"""What turns predictions into intervals, sets and survival curves."""
