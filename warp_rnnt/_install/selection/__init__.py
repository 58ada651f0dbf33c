"""Which variant serves which machine.

The installer, the loader and the doctor share this one decision. The folder is also copied into
the warp-rnnt-auto sdist, so it imports only the standard library and itself.
"""
