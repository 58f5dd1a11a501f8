"""What the machines of one job agree on: its code, its address, its secret and who runs what."""
