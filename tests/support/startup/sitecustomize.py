"""Every process that a test starts imports this first.

Such a process would otherwise spend a quarter of its imports, and over a second at its exit, looking for garbage.
"""

import atexit
import gc

gc.set_threshold(2_000_000)
atexit.register(gc.freeze)
