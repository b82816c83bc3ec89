"""`nk.profile`, which records what every rank does."""
