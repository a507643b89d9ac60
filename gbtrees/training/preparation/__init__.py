"""What is learned before any tree: which levels are kept, and the models of text."""
