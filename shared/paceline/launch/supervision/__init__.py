"""Keeps processes running: for `paceline run`, a node, a Compose container and a `LocalCluster`."""
