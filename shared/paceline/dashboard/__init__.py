"""The dashboard, and the figures that it shows."""
