"""Ends the loops that wait for a value that no kernel computes, such as `while loss > tolerance`.

From the source, `waits` finds the loops whose conditions depend on a read, and `exits` decides whether they
have another way out. Then `watch` counts the turns that make no `progress`, and gives the reads other values.
"""
