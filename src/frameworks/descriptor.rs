//! All that is particular to one framework. Each framework's file fills in one of these.

use super::hints::SizedInput;
use super::program::has_word;
use super::{Env, EnvSettings, Framework, LaunchContext, Learned, Program, Sign};

pub(super) struct Descriptor {
    pub framework: Framework,
    /// Whole words of the command, or of the image's name.
    pub words: &'static [&'static str],
    /// Where no framework's word is enough.
    pub signs: &'static [Sign],
    /// Parts of the paths of files that its process maps.
    pub files: &'static [&'static str],
    /// Whether a process with this environment takes memory before it needs it.
    pub reserves: fn(&Env) -> bool,
    pub adjust: fn(LaunchContext, &mut EnvSettings),

    pub sized_input: Option<SizedInput>,
    /// Says why, if this command surely leaves its GPU unused.
    pub needs_no_gpu: fn(&Program) -> Option<&'static str>,
    /// Says what to change, if this command leaves its pod's GPU idle for long.
    pub idles_gpu: fn(&Program) -> Option<&'static str>,
    /// Whether migfit can have it use the host's memory.
    pub may_spill: fn(&Program, &Learned) -> bool,
    /// What its authors say that it needs, as a clause.
    pub published_need: fn(&Program) -> Option<&'static str>,
    /// A V100 or a T4 is its last resort.
    pub avoids_capability_7: bool,
}

impl Descriptor {
    pub fn is_named_in(&self, text: &str) -> bool {
        self.words.iter().any(|word| has_word(text, word))
    }
}

/// A program of no framework. The others start from this.
pub(super) const PLAIN: Descriptor = Descriptor {
    framework: Framework::None,
    words: &[],
    signs: &[],
    files: &[],
    reserves: |_| false,
    adjust: |_, _| {},
    sized_input: None,
    needs_no_gpu: |_| None,
    idles_gpu: |_| None,
    may_spill: |_, _| false,
    published_need: |_| None,
    avoids_capability_7: false,
};
