"""What trees split on: how features are computed from columns, and cut into buckets."""
