"""Writing a run folder. `fedbeat.runs.run` reads one."""
