"""Batches through the loader and tokenizer services."""
