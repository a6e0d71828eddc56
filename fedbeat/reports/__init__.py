"""Tables, plots and HTML pages that are made from run folders. None needs Lightning."""
