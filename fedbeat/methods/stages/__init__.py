"""The stages that methods are made of, and the parts that those share."""
