//! AlphaFold 3, a JAX program whose memory follows the padded token count of its input.

mod ccd;
mod command;
mod input;
mod memory;
mod mmcif;
mod smiles;
mod tokens;

pub use command::{Command, InputPath, SCRIPT, split_flag};
pub use input::{FoldJob, read_jobs};
pub use memory::{DEFAULT_BUCKETS, bucket, estimate, may_spill};
pub use tokens::count_tokens;

use super::{Descriptor, Framework, Program, jax};

pub const XLA_FLAGS: &str = "XLA_FLAGS";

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
    out_of_memory: &[],
    reserves: jax::reserves,
    adjust: memory::adjust,
};

/// AlphaFold 2's script has the same name.
pub(super) fn is_version_2(program: &Program) -> bool {
    program.mentions(SCRIPT) && program.mentions("fasta_paths")
}
