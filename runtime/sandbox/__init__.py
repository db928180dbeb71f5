"""Running a program that nobody has read. Only `launch` runs outside the sandbox."""
