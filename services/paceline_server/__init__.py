"""The server: answers requests with a run's model, and follows the run as it trains."""
