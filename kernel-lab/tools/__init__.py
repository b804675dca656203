"""For working in the lab. Unlike the ops, these need the repository around them."""
