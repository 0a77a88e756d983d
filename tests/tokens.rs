//! `migfit tokens`, run as users run it.

mod support;

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data");

/// In a folder that holds these files. Standard output on success, or else standard error.
fn tokens(files: &[(&str, String)], args: &str) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
    let output = command
        .arg("tokens")
        .args(args.split(' '))
        .current_dir(&folder)
        .output()
        .unwrap();
    support::outcome(output)
}

fn count(job: Value) -> Result<u64, String> {
    tokens(&[("in.json", job.to_string())], "in.json").map(|text| text.trim().parse().unwrap())
}

fn protein(length: usize) -> Value {
    json!({"protein": {"id": "A", "sequence": "G".repeat(length)}})
}

/// The answers are those of AlphaFold 3's own tokenizer, at commit c0f97ed.
#[test]
fn counts_as_alphafold_3_does() {
    let cases: Vec<Value> = include_str!("data/alphafold3-tokens.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    assert_eq!(cases.len(), 24);
    for case in cases {
        let output: Value = serde_json::from_str(
            &tokens(&[("in.json", case["input"].to_string())], "in.json -o json").unwrap(),
        )
        .unwrap();
        let counts: Vec<_> = output["jobs"]
            .as_array()
            .unwrap()
            .iter()
            .map(|job| &job["tokens"])
            .collect();
        assert_eq!(json!(counts), case["tokens"], "{}", case["case"]);
    }
}

#[test]
fn a_folder_gives_its_largest_count_or_each_job_with_its_bucket() {
    let job = |name, length| json!({"name": name, "sequences": [protein(length)]}).to_string();
    let files = [
        ("in/b.json", job("two\nlines", 6000)),
        ("in/a.json", format!("\u{feff}{}", job("a", 257))),
        ("in/notes.txt", "x".into()),
        ("in/old/c.json", "x".into()),
    ];
    assert_eq!(tokens(&files, "in").unwrap(), "6000\n");
    let table = "\
FILE       JOB        TOKENS  BUCKET
in/a.json  a          257     512
in/b.json  two lines  6000    6000
";
    assert_eq!(tokens(&files, "in -o table").unwrap(), table);
    let output: Value =
        serde_json::from_str(&tokens(&files, "in/a.json -o json --buckets 128,257,384").unwrap())
            .unwrap();
    assert_eq!(
        output,
        json!({"largest": 257, "jobs": [{"file": "in/a.json", "name": "a", "tokens": 257, "bucket": 257}]})
    );
}

#[test]
fn a_users_components_count_inline_or_from_a_file() {
    let modified = json!({"protein": {"id": "A", "sequence": "GG", "modifications": [{"ptmType": "MY-1", "ptmPosition": 1}]}});
    let sequences = json!([modified, {"ligand": {"id": ["B", "C"], "ccdCodes": ["MY-1"]}}]);
    let text = std::fs::read_to_string(Path::new(DATA).join("user.cif")).unwrap();
    assert_eq!(
        count(json!({"sequences": sequences, "userCCD": text})),
        Ok(3 + 1 + 2 * 4)
    );
    for ending in [".gz", ".xz", ".zst"] {
        assert_eq!(
            count(
                json!({"sequences": sequences, "userCCDPath": format!("{DATA}/user.cif{ending}")})
            ),
            Ok(12),
            "{ending}"
        );
    }
    let beside =
        json!({"sequences": sequences, "userCCD": null, "userCCDPath": "own/my.cif"}).to_string();
    assert_eq!(
        tokens(&[("in/a.json", beside), ("in/own/my.cif", text)], "in").unwrap(),
        "12\n"
    );
}

#[test]
fn a_sugar_keeps_an_o1_that_is_bonded() {
    let sugars = json!([protein(1), {"ligand": {"id": ["B", "C"], "ccdCodes": ["NAG"]}}]);
    assert_eq!(
        count(json!({"sequences": sugars, "bondedAtomPairs": [[["A", 1, "N"], ["C", 1, "O1"]]]})),
        Ok(1 + 14 + 15)
    );
}

#[test]
fn bad_input_names_the_file_the_place_and_the_cause() {
    let with = |entity| json!({"sequences": [protein(3), entity]});
    for (job, expected) in [
        (
            with(json!({"ligand": {"id": "B", "ccdCodes": ["NOPE!"]}})),
            "sequences[1]: \"NOPE!\" is no code",
        ),
        (
            with(json!({"ligand": {"id": "B", "smiles": "C1CC"}})),
            "sequences[1]: smiles: ring 1 is never closed",
        ),
        (
            with(json!({"ligand": {"id": "B"}})),
            "sequences[1]: a ligand needs either",
        ),
        (
            with(json!({"rna": {"id": "B", "sequence": "AC GU"}})),
            "sequences[1]: the sequence has ' ' at position 3",
        ),
        (
            with(
                json!({"dna": {"id": "B", "sequence": "A", "modifications": [{"modificationType": "5CM", "basePosition": 0}]}}),
            ),
            "sequences[1]: \"5CM\" is at position 0, outside 1 to 1",
        ),
        (
            with(json!({"protein": {"id": "B", "count": 2, "sequence": "G"}})),
            "sequences[1]: it has both id and count",
        ),
        (
            with(json!({"protein": {"id": "B"}})),
            "sequences[1].protein: missing field `sequence`",
        ),
        (
            with(json!({"peptide": {}})),
            "sequences[1]: unknown variant `peptide`",
        ),
        (
            json!([{"sequences": [{"proteinChain": {"sequence": "G", "glycans": []}}]}]),
            "[0].sequences[0]: AlphaFold 3 refuses the server's glycans",
        ),
        (
            json!({"sequences": [protein(1)], "userCCDPath": "absent.cif"}),
            "userCCDPath \"absent.cif\": No such file",
        ),
        (
            json!({"sequences": []}),
            "sequences: there is nothing to fold",
        ),
        (json!([]), "its list of jobs is empty"),
    ] {
        let error = count(job).unwrap_err();
        assert!(error.contains(&format!("in.json: {expected}")), "{error}");
    }
    assert!(
        tokens(&[("in.json", "{\n\"sequences\": [,".into())], "in.json")
            .unwrap_err()
            .contains("line 2")
    );
    assert!(
        tokens(&[("in/x.txt", String::new())], "in")
            .unwrap_err()
            .contains("in: the folder has no *.json")
    );
}

#[test]
fn accepts_what_alphafold_3s_reader_does() {
    let own = |entity: &str, rest: &str| format!(r#"{{"sequences": [{entity}]{rest}}}"#);
    let servers = |entity: &str| {
        format!(
            "[{}]",
            own(
                &format!(r#"{{"rnaSequence": {{"sequence": "A"}}}}, {entity}"#),
                ""
            )
        )
    };
    let chain = |fields: &str| format!(r#"{{"protein": {{"id": "A", {fields}}}}}"#);
    let plain = chain(r#""sequence": "GG""#);
    for (text, expected) in [
        (own(&chain(r#""sequence": "GgaéG""#), ""), 5),
        (own(&chain(r#""sequence": "G", "sequence": "GGG""#), ""), 3),
        (
            own(
                &chain(r#""sequence": "NaN", "description": NaN, "modifications": {}"#),
                "",
            ),
            3,
        ),
        (
            own(&format!("{plain}, {}", chain(r#""sequence": """#)), ""),
            2,
        ),
        (
            own(
                &plain,
                r#", "name": "\"N", "userCCD": false, "bondedAtomPairs": "", "x": -Infinity"#,
            ),
            2,
        ),
        (
            own(
                r#"{"ligand": {"id": "A", "ccdCodes": ["ATP"], "smiles": ""}}"#,
                "",
            ),
            31,
        ),
        (
            servers(r#"{"note": 1, "ion": {"ion": "MG", "count": true}}"#),
            2,
        ),
        (
            servers(r#"{"ligand": {"ligand": "CCD_ATP", "ion": "MG"}}"#),
            32,
        ),
        (
            servers(r#"{"dnaSequence": {"sequence": "A", "count": -1}}"#),
            1,
        ),
    ] {
        let files = [("in/a.json", text.clone()), ("in/none.json", "[]".into())];
        assert_eq!(tokens(&files, "in"), Ok(format!("{expected}\n")), "{text}");
    }
    for text in [
        own(&plain, r#", "userCCD": None"#),
        own(&chain(r#""sequence": "gg""#), ""),
    ] {
        assert!(tokens(&[("a.json", text)], "a.json").is_err());
    }
}
