"""Sends a run's metrics to Weights & Biases and to MLflow."""
