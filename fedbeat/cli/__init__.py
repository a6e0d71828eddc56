"""The command line. It turns a command into a call and holds no logic."""
