"""What a private run lets out of a site: masked parts of sums, and noised releases.

A site's end is `guard`, and the coordinator's is `sums`. See docs/privacy.md.
"""
