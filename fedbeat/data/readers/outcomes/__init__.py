"""Reading an outcome that is no class: a number, a time to an event, or several labels."""
