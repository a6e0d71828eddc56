"""Matplotlib figures of runs. A plot function returns None if the runs hold nothing to draw."""
