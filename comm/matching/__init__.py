"""Matches the members' calls by key, has them agree, and explains a wait that does not end."""
