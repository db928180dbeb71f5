"""Finding, reading and comparing mathematical answers."""
