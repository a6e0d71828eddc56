"""Tables, plots and HTML pages that are made from run folders. This package imports no torch."""
