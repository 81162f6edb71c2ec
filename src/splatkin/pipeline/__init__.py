"""One module for each command, from files to files. `stages` lists the stages that they share.

This file imports none of them, so that rendering an avatar does not load the tracker's libraries.
"""
