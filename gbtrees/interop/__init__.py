"""Models on their way to other tools, and from them."""
