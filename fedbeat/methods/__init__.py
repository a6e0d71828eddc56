"""What the server decides: one method per file, each a list of stages."""
