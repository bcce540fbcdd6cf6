"""The one recipe for any table."""
