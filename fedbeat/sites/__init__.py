"""A federation between separate sites. Each keeps one WebSocket open to the coordinator.

`coordinator.py` sends orders, and `site.py` replies. An order is a `Message` with a `verb`:

    hello      The site gives its name and version, and accepts or refuses the run's privacy.
    enlist     In a private run, the site learns the run's id and who takes part.
    describe   The site loads its data and describes it. `count` asks further questions.
    brief      The site gets the method and the agreed description, and prepares to train.
    task       The site runs one task of a stage, as a simulated client would.
    result     The site stores a finished stage. `finish` then ends the run.
    dismiss    The site ends with an error.
    notice     The site learns who is connected and waited for. To this alone it does not reply.
"""
