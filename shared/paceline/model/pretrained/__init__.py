"""What the recipes on transformers' model classes share."""
