"""Telling others of a run: callbacks, the progress display and loggers."""
