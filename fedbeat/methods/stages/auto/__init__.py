"""The two stages of Auto. Read `learning` first, and then `blending`."""
