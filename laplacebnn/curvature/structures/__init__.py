"""The structures, which say what is kept of the curvature. Each is one file, and this is the table of their names."""

STRUCTURES = {structure.name: structure for structure in (Full(), Kronecker(), Diagonal())}


def as_structure(option: Any) -> Structure:
    """Return the object that `Laplace(structure=option)` stands for."""
    if isinstance(option, Structure):
        return option
    check_choice("structure", option, STRUCTURES, "or lb.LowRank(rank)")
    return STRUCTURES[option]
