"""What to train: `Recipe`, and the built-in recipes."""
