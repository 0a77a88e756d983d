//! libFuzzer's entry point. migfit has no library, so the parsers' modules are compiled in.

#![no_main]
#![allow(dead_code, unused_imports, reason = "only the parsers are called")]

#[path = "../../src/agent"]
mod agent {
    pub mod metering {
        pub mod cgroup;
        pub mod probe_report;
        pub mod process_peaks;
    }
}
#[path = "../../src/frameworks/mod.rs"]
mod frameworks;
#[path = "../../src/fuzz/properties.rs"]
mod properties;
#[path = "../../src/sizing/mod.rs"]
mod sizing;
#[path = "../../src/units.rs"]
mod units;

static PARSER: std::sync::LazyLock<String> =
    std::sync::LazyLock::new(|| std::env::var("PARSER").unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    match PARSER.as_str() {
        "cgroup" => properties::a_cgroup_file_gives_part_of_itself_or_nothing(&text),
        "shell" => {
            let (command, value) = text.split_once('\0').unwrap_or((&text, ""));
            properties::no_shell_string_gets_both_fractions(command, value);
            properties::no_shell_string_that_ends_in_inference_loses_its_gpu(command);
        }
        "oom" => properties::the_last_allocation_is_found_after_any_text(&text),
        "probe" => properties::a_probe_message_claims_no_more_than_the_driver_showed(bytes),
        "smiles" => properties::a_smiles_string_has_no_more_tokens_than_characters(&text),
        other => panic!("no parser is called {other}"),
    }
});
