"""What a finished run is for: predicting, finding wrong labels, and exporting."""
