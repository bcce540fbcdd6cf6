"""What the commands for a user's own data do."""
