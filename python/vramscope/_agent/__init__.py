"""What runs inside the user's interpreter.

That interpreter need not have vramscope installed. So this package imports only itself, relatively, the
standard library, and packages that the program has already imported.
"""
