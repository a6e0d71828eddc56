"""What is predicted. Each kind of outcome is one `Target`."""
