"""`nkern doctor`, which checks an installation."""
