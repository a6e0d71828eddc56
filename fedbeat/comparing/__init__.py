"""Running methods × settings × seeds. It knows no method."""
