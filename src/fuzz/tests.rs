//! The properties, on seeded mixtures of the pieces that each parser looks for.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::properties;

fn mixture(pieces: &'static str) -> impl Strategy<Value = String> {
    let piece = prop::sample::select(pieces.split('~').map(String::from).collect::<Vec<_>>());
    prop::collection::vec(
        prop_oneof![9 => piece, 1 => any::<char>().prop_map(String::from)],
        0..40,
    )
    .prop_map(|pieces| pieces.concat())
}

const SHELL: &str = "run_alphafold.py~ ~ ~ ~\n~\\~;~&~|~#~'~\"~$~(~)~{~}~A~=~--~-~no~run_inference~false~--buckets~--fsdp-devices~0~,~\
    99999999999999999999~1e999~XLA_CLIENT_MEM_FRACTION~FLAGS_allocator_strategy~vllm~--gpu-memory-utilization~é";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn cgroup_files(text in "([0-9a-f]{63,65}|[/:.\n-]|\\PC){0,12}") {
        properties::a_cgroup_file_gives_part_of_itself_or_nothing(&text);
    }

    #[test]
    fn shell_strings(command in mixture(SHELL), value in mixture(SHELL)) {
        properties::no_shell_string_gets_both_fractions(&command, &value);
        properties::no_shell_string_that_ends_in_inference_loses_its_gpu(&command);
    }

    #[test]
    fn oom_texts(text in mixture("trying to allocate ~Cannot allocate ~1~9999999999~.~ ~GiB~B~é")) {
        properties::an_oom_is_found_after_any_text(&text);
    }

    #[test]
    fn probe_messages(live in any::<u64>(), pool in any::<Option<u64>>(), shift in 0..64) {
        let (live, pool) = (live >> shift, pool.map(|bytes| bytes >> shift));
        let message = serde_json::json!({"framework": "jax", "live": live, "pool": pool, "last": true, "exact": true});
        properties::a_probe_message_claims_no_more_than_the_driver_showed(message.to_string().as_bytes());
    }

    #[test]
    fn smiles_strings(smiles in mixture("C~c~Cl~H~[~]~(~)~1~%~2~+~@~.~*~=~Na")) {
        properties::a_smiles_string_has_no_more_tokens_than_characters(&smiles);
    }
}

#[test]
fn the_fuzzers_seeds_pass() {
    let seeds = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fuzz/seeds");
    for entry in std::fs::read_dir(seeds).unwrap() {
        let entry = entry.unwrap();
        super::check(
            entry.file_name().to_str().unwrap(),
            &std::fs::read(entry.path()).unwrap(),
        );
    }
}
