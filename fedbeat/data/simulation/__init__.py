"""Making one data set into clients: splits, label noise and absences."""
