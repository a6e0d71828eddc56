"""What a private run lets out of a site: masked parts of sums, and noised releases.

`guard` is a site's end, and `sums` the coordinator's. See docs/privacy.md.
"""
