"""One rank's arrays: their memory, who may overwrite it, and other libraries' arrays."""
