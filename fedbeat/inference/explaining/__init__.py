"""Why a model says what it says: importance, effects and reasons, by the columns of a table."""
