//! The binary under each of its names, with no cluster.

mod support;

use std::os::unix::process::CommandExt;
use std::process::Command;

fn run(name: &str, args: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_migfit"));
    command.arg0(format!("/bin/{name}")).args(args);
    support::outcome(
        command
            .env("KUBECONFIG", "/nonexistent")
            .env_remove("KUBERNETES_SERVICE_HOST")
            .output()
            .unwrap(),
    )
}

#[test]
fn usage_has_the_name_that_was_typed() {
    for (name, typed) in [("migfit", "migfit"), ("kubectl-migfit", "kubectl migfit")] {
        assert!(
            run(name, &["--help"])
                .unwrap()
                .contains(&format!("Usage: {typed} <COMMAND>"))
        );
        let refusal = run(name, &["-n", "lab", "report", "extra"]).unwrap_err();
        assert!(
            refusal.contains(&format!("Usage: {typed} report")),
            "{refusal}"
        );
    }
}

#[test]
fn bad_input_is_named() {
    for (args, cause) in [
        (&["status"][..], "there is no usable kubeconfig"),
        (
            &["report", "--kubeconfig", "/nonexistent"],
            "cannot read /nonexistent",
        ),
        (&["report", "-n", "a/../b"], "a namespace's name has"),
        (&["status", "-o", "html"], "possible values: json, yaml"),
        (&["completions", "csh"], "possible values: bash"),
    ] {
        let refusal = run("migfit", args).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn bash_completes_with_the_script() {
    let script = run("migfit", &["completions", "bash"]).unwrap();
    let ask = r#"COMP_WORDS=(migfit report -o h) COMP_CWORD=3; _migfit migfit h -o; echo "${COMPREPLY[@]}""#;
    let output = Command::new("bash")
        .args(["-c", &format!("{script}\n{ask}")])
        .output()
        .unwrap();
    assert_eq!(support::outcome(output).unwrap(), "html\n");
}

#[test]
fn kubectl_is_told_what_may_come_next() {
    for (words, expected) in [
        (&["st"][..], "status\n:4\n"),
        (&["-n", "lab", "report", "--all"], "--all-namespaces\n:4\n"),
        (&["status", "--output", ""], "json\nyaml\n:4\n"),
        (&["completions", "z"], "zsh\n:4\n"),
        (&["explain", "-f", ""], ":0\n"),
    ] {
        assert_eq!(run("kubectl_complete-migfit", words).unwrap(), expected);
    }
}
