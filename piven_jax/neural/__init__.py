"""Neural methods, their networks and their trainers."""
