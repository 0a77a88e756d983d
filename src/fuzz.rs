//! The parsers of text that users or their programs write, on seeded mixtures of the pieces that they look for.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::frameworks::alphafold3::{Command, count_tokens, read_jobs};
use crate::frameworks::{self, Learned, Program, Sighting, Situation};

fn mixture(pieces: &'static str) -> impl Strategy<Value = String> {
    let piece = prop::sample::select(pieces.split('~').map(String::from).collect::<Vec<_>>());
    prop::collection::vec(prop_oneof![9 => piece, 1 => any::<char>().prop_map(String::from)], 0..40)
        .prop_map(|pieces| pieces.concat())
}

const SHELL: &str = "run_alphafold.py~ ~ ~ ~\n~\\~;~&~|~#~'~\"~$~(~)~{~}~A~=~--~-~no~run_inference~false~--buckets~--fsdp-devices~0~,~\
    99999999999999999999~1e999~XLA_CLIENT_MEM_FRACTION~FLAGS_allocator_strategy~vllm~--gpu-memory-utilization~é";

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_shell_string_gets_both_fractions(command in mixture(SHELL), value in mixture(SHELL)) {
        let (program, learned) = (Program::of(&command, &[("A", &value)]), Learned::default());
        let framework = frameworks::recognise(&program, Sighting::default());
        let settings = frameworks::settings(framework, Situation::on(9728, &program, &learned));
        let fractions = settings.set.iter().filter(|(name, value)| name.ends_with("MEM_FRACTION") && !value.is_empty());
        prop_assert!(fractions.count() <= 1);
        prop_assert!((f64::MIN_POSITIVE..=1.0).contains(&frameworks::pool_share(framework, &program, &learned)));
    }

    #[test]
    fn no_shell_string_that_ends_in_inference_loses_its_gpu(before in mixture(SHELL)) {
        let command = Command::of(&Program::of(&format!("{before} \npython run_alphafold.py"), &[]));
        let _ = (command.buckets(), command.inputs(), command.shape());
        prop_assert!(!command.needs_no_gpu());
    }

    #[test]
    fn the_last_allocation_is_found_after_any_text(before in mixture("trying to allocate ~Cannot allocate ~1~9999999999~.~ ~GiB~B~é")) {
        let _ = frameworks::failed_allocation(&before);
        prop_assert_eq!(frameworks::failed_allocation(&format!("{before} Tried to allocate 3 MiB")).map(|size| size.0), Some(3));
    }

    #[test]
    fn a_smiles_string_has_no_more_tokens_than_characters(smiles in mixture("C~c~Cl~H~[~]~(~)~1~%~2~+~@~.~*~=~Na")) {
        let input = serde_json::json!({"sequences": [{"ligand": {"smiles": smiles}}]}).to_string();
        let tokens = count_tokens(&read_jobs(input.as_bytes()).unwrap()[0], |_| unreachable!());
        prop_assert!(tokens.unwrap_or(0) <= smiles.len() as u64);
    }
}
