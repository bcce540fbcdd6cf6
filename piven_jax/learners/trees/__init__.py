"""Trees as flat arrays, and the forests made of them."""
