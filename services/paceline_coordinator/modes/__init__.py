"""What differs between the modes of training. No I/O."""
