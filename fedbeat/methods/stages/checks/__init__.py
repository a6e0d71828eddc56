"""The stages that follow a method's own once labels have been drawn at random and checked.

checks   Fit a second model on the checked rows. It gives every row a belief about its true class.
(then)   Train again, on the beliefs.
assess   Estimate the accuracy against true labels.

The stages before `checks` see the drawn rows' labels as they were first given. So the first model
knows no more of a checked row than of any other, and what holds for the one holds for the other.
"""
