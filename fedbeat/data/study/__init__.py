"""The schema that a study declares, and how a site's own file is brought to it."""
