"""Lets a `sync` trainer pull during its forward pass, and push during its backward pass."""
