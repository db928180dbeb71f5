"""Running untrusted programs. Only `launch` runs outside the sandbox.

It passes the other modules in as text, each as one argument of a command. So they may import only
the standard library and each other, and each must stay below Linux's limit of 128 KiB.
"""
