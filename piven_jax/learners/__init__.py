"""What can be fitted, behind one contract."""
