//! Holds the source to its layout: imports point one way, and decisions are pure.

use std::fs;
use std::path::{Path, PathBuf};

/// Each imports only from those before it.
const LAYERS: [&str; 15] = [
    "units",
    "text",
    "device",
    "sizing",
    "frameworks",
    "policy",
    "planner",
    "api",
    "cluster",
    "nvml",
    "agent",
    "admission",
    "controller",
    "simulation",
    "cli",
];
const IO: [&str; 8] = [
    "tokio::",
    "async ",
    "tracing::",
    "std::fs",
    "std::env",
    "Instant",
    "SystemTime",
    "::now()",
];
const KUBERNETES: [&str; 2] = ["k8s_openapi", "kube::"];

/// Each file of a layer with its code, less comments and tests.
fn code_of(layer: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("src")
        .join(layer);
    let mut paths = vec![root.with_extension("rs"), root];
    let mut files = Vec::new();
    while let Some(path) = paths.pop() {
        if path
            .file_stem()
            .is_some_and(|name| name == "tests" || name == "bench")
        {
            continue;
        } else if path.is_dir() {
            paths.extend(
                fs::read_dir(&path)
                    .unwrap()
                    .map(|entry| entry.unwrap().path()),
            );
        } else if path.is_file() && path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|line| *line != "mod tests {");
            let code = lines.filter(|line| !line.trim_start().starts_with("//"));
            files.push((path, code.collect::<Vec<_>>().join("\n")));
        }
    }
    assert!(!files.is_empty(), "there is no src/{layer}");
    files
}

fn assert_free_of(layer: &str, words: &[impl AsRef<str>]) {
    for (path, code) in code_of(layer) {
        for word in words.iter().map(AsRef::as_ref) {
            assert!(!code.contains(word), "{} uses {word}", path.display());
        }
    }
}

#[test]
fn imports_point_one_way() {
    for (index, layer) in LAYERS.iter().enumerate() {
        let later = LAYERS[index + 1..]
            .iter()
            .map(|later| format!("crate::{later}"));
        // A list in braces would hide its layers from this test.
        let forbidden: Vec<_> = later.chain(["crate::{".into()]).collect();
        assert_free_of(layer, &forbidden);
    }
}

#[test]
fn decisions_use_no_io_clock_or_kubernetes_type() {
    for layer in [
        "units",
        "device",
        "sizing",
        "frameworks",
        "policy",
        "planner",
    ] {
        assert_free_of(layer, &IO);
        assert_free_of(layer, &KUBERNETES);
    }
    assert_free_of("admission", &IO);
}
