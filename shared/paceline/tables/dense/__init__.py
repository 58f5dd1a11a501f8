"""Dense parameters with their optimizers, in flat memory."""
