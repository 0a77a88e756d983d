//! The Chemical Component Dictionary, as far as counting atoms needs it.

use std::collections::HashMap;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

use super::mmcif;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Component {
    pub heavy_atoms: u64,
    pub has_oxt: bool,
    pub has_op3: bool,
    pub has_o1: bool,
    pub is_sugar: bool,
}

impl Component {
    fn new(heavy_atoms: u64, marks: &[&str]) -> Self {
        let [has_oxt, has_op3, has_o1, is_sugar] =
            ["OXT", "OP3", "O1", "sugar"].map(|mark| marks.contains(&mark));
        Self {
            heavy_atoms,
            has_oxt,
            has_op3,
            has_o1,
            is_sugar,
        }
    }
}

static STANDARD: LazyLock<HashMap<&str, Component>> = LazyLock::new(|| {
    let rows = include_str!("ccd.tsv").lines().filter_map(|line| {
        let [code, heavy_atoms, marks @ ..] = &line.split('\t').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some((*code, Component::new(heavy_atoms.parse().ok()?, marks)))
    });
    rows.collect()
});

/// The standard components, under those that an input brings along.
#[derive(Default)]
pub struct Dictionary(HashMap<String, Component>);

impl Dictionary {
    pub fn with_user_ccd(text: &str) -> Result<Self> {
        let mut own = HashMap::new();
        for block in mmcif::blocks(text)? {
            let column = |tag| {
                block
                    .columns
                    .get(tag)
                    .with_context(|| format!("data_{} has no {tag}", block.name))
            };
            let atoms = column("_chem_comp_atom.atom_id")?
                .iter()
                .zip(column("_chem_comp_atom.type_symbol")?);
            let heavy: Vec<_> = atoms
                .filter(|(_, element)| !matches!(**element, "H" | "D"))
                .map(|(atom, _)| *atom)
                .collect();
            // AlphaFold 3 takes its list of sugars from the standard dictionary alone.
            let is_sugar = STANDARD
                .get(block.name)
                .is_some_and(|standard| standard.is_sugar);
            own.insert(
                block.name.to_owned(),
                Component {
                    is_sugar,
                    ..Component::new(heavy.len() as u64, &heavy)
                },
            );
        }
        ensure!(!own.is_empty(), "it has no data_ block");
        Ok(Self(own))
    }

    pub fn get(&self, code: &str) -> Result<Component> {
        let found = self.0.get(code).or_else(|| STANDARD.get(code)).copied();
        found.with_context(|| {
            format!("{code:?} is no code of the Chemical Component Dictionary, nor of userCCD")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_table_is_read() {
        assert_eq!(
            STANDARD
                .values()
                .filter(|component| component.heavy_atoms > 0)
                .count(),
            49193
        );
        let atoms =
            ["ATP", "NAD", "FAD", "HEM", "7BU", "NA"].map(|code| STANDARD[code].heavy_atoms);
        assert_eq!(atoms, [31, 44, 53, 43, 41, 1]);
    }
}
