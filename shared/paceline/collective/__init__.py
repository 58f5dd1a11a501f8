"""Process groups of torch.distributed that can be formed again after a fault."""
