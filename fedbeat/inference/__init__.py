"""Using a finished run: predicting, exporting, adapting to a client, and scoring labels."""
