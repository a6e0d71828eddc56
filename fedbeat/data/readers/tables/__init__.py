"""From a table's file to its columns, their roles and their types."""
