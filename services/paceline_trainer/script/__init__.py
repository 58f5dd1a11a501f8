"""The trainer service for a user's script, which has the main thread while the service has another."""
