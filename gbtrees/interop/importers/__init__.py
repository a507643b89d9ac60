"""Reading other libraries' models and parameters."""
