"""Writing a run folder. `fedbeat.results.run` reads one."""
