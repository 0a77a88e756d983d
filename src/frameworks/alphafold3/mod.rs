//! AlphaFold 3, a JAX program whose memory follows the padded token count of its input.

mod ccd;
mod command;
mod input;
mod memory;
mod mmcif;
mod mounted;
mod python_json;
mod smiles;
mod tokens;

pub use command::{Command, InputPath, SCRIPT, split_flag};
pub use input::{Compression, FoldJob, read_jobs};
pub use memory::{DEFAULT_BUCKETS, bucket};
pub use tokens::count_tokens;

use super::{Descriptor, Framework, PLAIN, Program, SizedInput, jax};

pub const XLA_FLAGS: &str = "XLA_FLAGS";

const NO_INFERENCE: &str = "AlphaFold 3 runs no inference on a GPU here";
const SEARCH_ADVICE: &str = "its GPU idles through AlphaFold 3's search: run that in a pod of its own, with --norun_inference";

pub(super) const ALPHAFOLD3: Descriptor = Descriptor {
    framework: Framework::Alphafold3,
    words: &[
        SCRIPT,
        "alphafold3",
        "norun_inference",
        "norun_data_pipeline",
        "run_data_pipeline",
    ],
    files: &["/alphafold3/cpp"],
    reserves: jax::reserves,
    adjust: memory::adjust,
    sized_input: Some(SizedInput {
        count: mounted::most_tokens,
        pad: memory::padded,
        shape: |program| Command::of(program).shape(),
        estimate: memory::estimate_for,
    }),
    needs_no_gpu: |program| Command::of(program).needs_no_gpu().then_some(NO_INFERENCE),
    idles_gpu: |program| Command::of(program).searches().then_some(SEARCH_ADVICE),
    may_spill: memory::may_spill,
    avoids_capability_7: true,
    ..PLAIN
};

/// AlphaFold 2's script has the same name.
pub(super) fn is_version_2(program: &Program) -> bool {
    program.mentions(SCRIPT) && program.mentions("fasta_paths")
}
