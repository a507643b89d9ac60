"""The kinds of feature, each a subclass of `FeatureKind` in its own file."""
