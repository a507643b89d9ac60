"""From the user's own containers to tables, targets, weights and groups."""
