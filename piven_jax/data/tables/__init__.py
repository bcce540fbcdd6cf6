"""Users' own tables: reading, typing the columns and writing."""
