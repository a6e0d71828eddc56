"""Stored runs keep the rules by which their data was read, held out and scored."""

# Raise it when those rules change, and keep the earlier ones working.
EDITION = 2
