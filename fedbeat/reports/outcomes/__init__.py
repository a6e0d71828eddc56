"""How the terminal and the report show a number, a time to an event and several labels."""
