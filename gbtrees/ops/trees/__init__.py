"""Finished trees: their nodes, the split test, and the walks that give logits."""
