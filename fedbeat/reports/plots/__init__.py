"""Matplotlib figures of runs. Each function gives None where the runs hold nothing to draw."""
