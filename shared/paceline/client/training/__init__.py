"""`paceline.Training`: a user's own script, with the same weights through any fault."""
