"""A model as one C99 file: tables, functions that read them, and a statement for each scalar."""
