"""The run folder. `run` reads one, `folder` writes one, and `migration` converts old formats."""
