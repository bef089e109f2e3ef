"""What runs inside a watched process.

That process may have no nshenv, and must not behave otherwise for being watched. So these files import only each
other and modules that Python has loaded at start-up anyway, and their syntax suits Python 3.8.
"""
