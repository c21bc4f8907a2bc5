"""`epochless run`: an unchanged program, whose loaders are served by ours over a cache.

launch.py              starts Python anew, with `boot/` on its path, which its child processes inherit
boot/sitecustomize.py  hooks torch's loader once the program imports it, and imports us at the first epoch
loaders.py             what those hooks call
summary.py             the lines at the exit
"""
