//! Counts the atoms of a SMILES string that are not hydrogen. It checks the syntax, not the chemistry.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

pub fn heavy_atoms(smiles: &str) -> Result<u64> {
    // What follows a space is the molecule's name.
    let smiles = smiles.split_whitespace().next().context("it is empty")?;
    let mut count = 0;
    let mut depth = 0u32;
    let mut open_rings = BTreeSet::new();
    let mut rest = smiles;
    while let Some(first) = rest.chars().next() {
        let place = smiles.len() - rest.len() + 1;
        let mut length = 1;
        match first {
            '[' => {
                let (atom, _) = rest[1..]
                    .split_once(']')
                    .with_context(|| format!("the [ at character {place} is never closed"))?;
                count +=
                    u64::from(is_heavy(atom).with_context(|| {
                        format!("the atom at character {place} has no element")
                    })?);
                length = atom.len() + 2;
            }
            'B' | 'C' | 'N' | 'O' | 'P' | 'S' | 'F' | 'I' | 'b' | 'c' | 'n' | 'o' | 'p' | 's'
            | '*' => {
                count += 1;
                length += usize::from(rest.starts_with("Cl") || rest.starts_with("Br"));
            }
            '0'..='9' | '%' => {
                let number = match rest.strip_prefix("%(") {
                    Some(long) => long
                        .split_once(')')
                        .map(|(number, _)| (number, number.len() + 3)),
                    None if first == '%' => rest.get(1..3).map(|number| (number, 3)),
                    None => Some((&rest[..1], 1)),
                };
                let ring =
                    number.and_then(|(number, length)| Some((number.parse::<u32>().ok()?, length)));
                let ring =
                    ring.with_context(|| format!("the % at character {place} has no ring number"))?;
                length = ring.1;
                if !open_rings.remove(&ring.0) {
                    open_rings.insert(ring.0);
                }
            }
            '(' => depth += 1,
            ')' => {
                depth = depth
                    .checked_sub(1)
                    .with_context(|| format!("the ) at character {place} closes nothing"))?
            }
            '-' | '=' | '#' | '$' | ':' | '/' | '\\' | '.' | '~' | '<' | '>' => {}
            _ => bail!(
                "{first:?} at character {place} is not SMILES; most elements need brackets, as in [Na+]"
            ),
        }
        rest = &rest[length..];
    }
    ensure!(depth == 0, "a ( is never closed");
    open_rings
        .first()
        .map_or(Ok(count), |ring| bail!("ring {ring} is never closed"))
}

/// From what stands between the brackets: an isotope, an element, and then hydrogens that are not atoms of their own.
fn is_heavy(atom: &str) -> Option<bool> {
    let symbol = atom.trim_start_matches(|c: char| c.is_ascii_digit());
    if let Some(atomic_number) = symbol.strip_prefix('#') {
        return Some(atomic_number.split(|c: char| !c.is_ascii_digit()).next()? != "1");
    }
    let is_hydrogen = symbol
        .strip_prefix('H')
        .is_some_and(|after| !after.starts_with(|c: char| c.is_ascii_lowercase()));
    symbol
        .starts_with(|c: char| c.is_ascii_alphabetic() || c == '*')
        .then_some(!is_hydrogen)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn counts_every_spelling_of_an_atom() {
        for (smiles, atoms) in [
            ("*CC", 3),
            ("ClCBr", 3),
            ("Sc1cc[nH]c1", 6),
            ("[H+].[He].[3H][#1]", 1),
            ("C%12CC%12 ring", 3),
            ("C%(100)CC%(100)", 3),
            ("N->[Pt]<-N", 3),
        ] {
            assert_eq!(heavy_atoms(smiles).unwrap(), atoms, "{smiles}");
        }
    }

    #[test]
    fn names_what_is_wrong() {
        for (smiles, expected) in [
            ("", "empty"),
            ("C[Na", "character 2"),
            ("NaCl", "'a' at character 2"),
            ("C1CC", "ring 1"),
            ("C(C", "never closed"),
            ("C)", "closes nothing"),
            ("[]", "no element"),
            ("C%1", "no ring number"),
        ] {
            let error = heavy_atoms(smiles).unwrap_err().to_string();
            assert!(error.contains(expected), "{smiles}: {error}");
        }
    }

    proptest! {
        #[test]
        fn no_text_makes_it_panic(text in r"[Cl\[\]()%1H#é ]{0,20}") {
            let _ = heavy_atoms(&text);
        }
    }
}
