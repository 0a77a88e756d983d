//! A standard residue is one token. Anything else is one token for each heavy atom that stays once it is linked.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::ccd::Dictionary;
use super::input::{Entity, FoldJob, Ids, Ligand, Polymer};
use super::smiles;

struct Alphabet {
    /// Any other letter, a small one too, stands for the unknown residue.
    letters: &'static str,
    unknown_code: &'static str,
    is_protein: bool,
}

const PROTEIN: Alphabet = Alphabet {
    letters: "ACDEFGHIKLMNPQRSTVWY",
    unknown_code: "UNK",
    is_protein: true,
};
const RNA: Alphabet = Alphabet {
    letters: "ACGU",
    unknown_code: "N",
    is_protein: false,
};
const DNA: Alphabet = Alphabet {
    letters: "ACGT",
    unknown_code: "DN",
    is_protein: false,
};

const ONE_TOKEN_IN_PROTEIN: &str =
    "ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL UNK MSE";
const ONE_TOKEN_IN_NUCLEIC_ACID: &str = "A C G U N DA DC DG DT DN";

/// `read` gives the text of a file that the input names.
pub fn count_tokens(job: &FoldJob, read: impl Fn(&str) -> Result<String>) -> Result<u64> {
    let dictionary = &dictionary(job, read)?;
    let mut total = 0u64;
    for (index, entity) in job.sequences.iter().enumerate() {
        let tokens = match entity {
            Entity::Protein(chain) => polymer(chain, &PROTEIN, dictionary),
            Entity::Rna(chain) => polymer(chain, &RNA, dictionary),
            Entity::Dna(chain) => polymer(chain, &DNA, dictionary),
            Entity::Ligand(molecule) => ligand(molecule, job, dictionary),
        };
        total = total
            .saturating_add(tokens.with_context(|| format!("{}sequences[{index}]", job.place))?);
    }
    ensure!(
        !job.sequences.is_empty(),
        "{}sequences: there is nothing to fold",
        job.place
    );
    ensure!(
        total > 0,
        "{}sequences: there is nothing to fold: AlphaFold 3 drops a chain that has only unknown residues, such as small letters",
        job.place
    );
    Ok(total)
}

fn dictionary(job: &FoldJob, read: impl Fn(&str) -> Result<String>) -> Result<Dictionary> {
    match [&job.user_ccd, &job.user_ccd_path]
        .map(|field| field.as_deref().filter(|text| !text.is_empty()))
    {
        [None, None] => Ok(Dictionary::default()),
        [Some(text), None] => {
            Dictionary::with_user_ccd(text).with_context(|| format!("{}userCCD", job.place))
        }
        [None, Some(path)] => {
            let dictionary = read(path).and_then(|text| Dictionary::with_user_ccd(&text));
            dictionary.with_context(|| format!("{}userCCDPath {path:?}", job.place))
        }
        [Some(_), Some(_)] => bail!("{}userCCD: it cannot stand beside userCCDPath", job.place),
    }
}

impl Ids {
    fn all(&self) -> &[String] {
        match self {
            Self::One(id) => std::slice::from_ref(id),
            Self::Many(ids) => ids,
        }
    }
}

fn copies(id: Option<&Ids>, count: Option<u32>) -> Result<u64> {
    match (id, count) {
        (Some(_), Some(_)) => bail!("it has both id and count: list one id for each copy"),
        (Some(ids), None) => Ok(ids.all().len() as u64),
        (None, count) => Ok(count.unwrap_or(1).into()),
    }
}

/// The server writes `CCD_ATP` for `ATP`.
fn bare(code: &str) -> &str {
    code.strip_prefix("CCD_").unwrap_or(code)
}

fn polymer(chain: &Polymer, alphabet: &Alphabet, dictionary: &Dictionary) -> Result<u64> {
    ensure!(
        chain.glycans.is_none(),
        "AlphaFold 3 refuses the server's glycans: give them as ligands, with bondedAtomPairs"
    );
    if let Some((index, letter)) = chain
        .sequence
        .chars()
        .enumerate()
        .find(|(_, letter)| !letter.is_alphabetic())
    {
        bail!(
            "the sequence has {letter:?} at position {}, which is no letter",
            index + 1
        );
    }
    let length = chain.sequence.chars().count();
    // Of two modifications at one position, the last counts.
    let modified: BTreeMap<_, _> = chain
        .modifications
        .iter()
        .flatten()
        .map(|change| (change.position, bare(&change.code)))
        .collect();
    let one_token = if alphabet.is_protein {
        ONE_TOKEN_IN_PROTEIN
    } else {
        ONE_TOKEN_IN_NUCLEIC_ACID
    };
    let mut tokens = length as u64;
    for (&position, &code) in &modified {
        ensure!(
            (1..=length).contains(&position),
            "{code:?} is at position {position}, outside 1 to {length}"
        );
        if !one_token.split(' ').any(|standard| standard == code) {
            let component = dictionary.get(code)?;
            let loses_an_atom = if alphabet.is_protein {
                component.has_oxt && position < length
            } else {
                component.has_op3 && position > 1
            };
            tokens = tokens - 1 + component.heavy_atoms - u64::from(loses_an_atom);
        }
    }
    let is_unknown = |(letter, position): (char, usize)| {
        modified
            .get(&position)
            .map_or(!alphabet.letters.contains(letter), |code| {
                *code == alphabet.unknown_code
            })
    };
    let is_dropped = chain.sequence.chars().zip(1..).all(is_unknown);
    Ok(if is_dropped { 0 } else { tokens }.saturating_mul(copies(chain.id.as_ref(), chain.count)?))
}

fn ligand(molecule: &Ligand, job: &FoldJob, dictionary: &Dictionary) -> Result<u64> {
    let copies = copies(molecule.id.as_ref(), molecule.count)?;
    let codes: Vec<_> = match (&molecule.ccd_codes, &molecule.ligand, &molecule.smiles) {
        (Some(codes), None, None) if !codes.is_empty() => {
            codes.iter().map(String::as_str).collect()
        }
        (None, Some(code), None) => vec![bare(code)],
        (None, None, Some(smiles)) => {
            return Ok(smiles::heavy_atoms(smiles)
                .context("smiles")?
                .saturating_mul(copies));
        }
        _ => bail!("a ligand needs either ccdCodes or smiles"),
    };
    let bonded = || job.bonded_atom_pairs.iter().flatten().flatten();
    let mut tokens = 0u64;
    for (code, residue) in codes.into_iter().zip(1..) {
        let component = dictionary.get(code)?;
        tokens = tokens.saturating_add(component.heavy_atoms.saturating_mul(copies));
        // A sugar loses its O1, unless a bond needs that atom.
        if component.is_sugar && component.has_o1 {
            let keeps_it = |id: &&String| {
                bonded()
                    .any(|(chain, number, atom)| chain == *id && *number == residue && atom == "O1")
            };
            tokens -= copies
                - molecule
                    .id
                    .iter()
                    .flat_map(Ids::all)
                    .filter(keeps_it)
                    .count() as u64;
        }
    }
    Ok(tokens)
}
