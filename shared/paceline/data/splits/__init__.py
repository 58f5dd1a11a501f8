"""Which files and records are for training, and which are held out."""
