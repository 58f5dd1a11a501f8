"""`ParamClient`."""
