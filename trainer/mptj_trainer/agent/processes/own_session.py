"""The fork server's first import, which moves the server to a session of its own.

A terminal, or `timeout`, signals the whole process group of `mptj run`. The signal means "save
first", and the round can't be saved if the server dies of it.
"""

import os

os.setsid()
