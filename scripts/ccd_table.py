"""Prints the table of heavy atoms that `migfit tokens` counts with.

    pip install biotite==1.6.0
    python scripts/ccd_table.py >src/frameworks/alphafold3/ccd.tsv

biotite bundles the wwPDB's Chemical Component Dictionary, which is in the public domain (CC0).
"""

import re
from collections import defaultdict

import biotite
from biotite.structure.info import get_ccd

# The atoms that leave when a component is linked to another.
LEAVING_ATOMS = ("OXT", "OP3", "O1")


def column(category: str, name: str) -> list[str]:
    return [str(value) for value in get_ccd()[category][name].as_array()]


def main() -> None:
    heavy_atoms: dict[str, set[str]] = defaultdict(set)
    columns = (column("chem_comp_atom", name) for name in ("comp_id", "atom_id", "type_symbol"))
    for code, atom, element in zip(*columns, strict=True):
        if element not in ("H", "D"):
            heavy_atoms[code].add(atom)

    print(
        f"# From the wwPDB Chemical Component Dictionary (CC0), as biotite {biotite.__version__} bundles it."
    )
    print("# Made by scripts/ccd_table.py. Code, heavy atoms, then which of OXT, OP3, O1 and sugar apply.")
    for code, kind in sorted(zip(column("chem_comp", "id"), column("chem_comp", "type"), strict=True)):
        atoms = heavy_atoms[code]
        marks = [atom for atom in LEAVING_ATOMS if atom in atoms]
        if re.search(r"\bsaccharide\b", kind.lower()):
            marks.append("sugar")
        print(code, len(atoms), *marks, sep="\t")


if __name__ == "__main__":
    main()
