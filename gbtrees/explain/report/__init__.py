"""One self-contained HTML page about a model and some rows, to hand to a reviewer."""
